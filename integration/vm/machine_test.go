//go:build vm

package vm

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/vm/internal/qemu"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// patience is how long a script may take. Only a failure takes that long.
const patience = 10 * time.Minute

// prelude gives every script its vocabulary.
const prelude = `
export SANDBOX_TEST_HELPER_DIR=/usr/local/share/rootfs
# launch ID 'STEPS' [FLAG...] starts a container of the workload with ctr.
launch() {
	id=$1 steps=$2; shift 2
	ctr run --detach --null-io --runtime "$RUNTIME" --mount "type=bind,src=$SHARED,dst=/shared,options=bind:rw" \
		"$@" --rootfs /usr/local/share/rootfs "$id" /workload $steps
}
# The tests' runc is built without libseccomp.
nerdctl_run() {
	nerdctl run --detach --runtime "$RUNTIME" --network none --security-opt seccomp=unconfined -v "$SHARED:/shared" "$@"
}
# await COMMAND... repeats a command until it succeeds.
await() {
	deadline=$(($(date +%s) + 120))
	until "$@"; do
		[ "$(date +%s)" -lt $deadline ] || { echo "gave up waiting for: $*" >&2; exit 1; }
		sleep 0.3
	done
}
gone() { ! [ -e "$1" ]; }
# ended PID also accepts a process that nobody has reaped yet.
ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }
`

// A boot takes long, so tests pass one guest on until one of them fails.
var (
	shared  *qemu.Guest
	workDir string
	tenants int
)

func TestMain(m *testing.M) {
	var err error
	if workDir, err = os.MkdirTemp("", "guest"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(workDir)
	defer discardGuest()
	m.Run()
}

func discardGuest() {
	if shared != nil {
		shared.CutPower()
		shared = nil
	}
}

// A machine is the guest, lent to one test, which has a containerd namespace of its own.
type machine struct {
	*qemu.Guest
	t         *testing.T
	namespace string
}

func newMachine(t *testing.T) *machine {
	t.Helper()
	if shared == nil {
		shared = newGuest(t, workDir)
	}
	t.Cleanup(func() {
		if t.Failed() {
			discardGuest()
		}
	})
	tenants++
	return moveInto(t, shared, "test"+strconv.Itoa(tenants))
}

// parallelMachine is for a long test, which gets a guest to itself.
func parallelMachine(t *testing.T) *machine {
	t.Helper()
	t.Parallel()
	guest := newGuest(t, t.TempDir())
	t.Cleanup(func() { guest.CutPower() })
	return moveInto(t, guest, "test")
}

func newGuest(t *testing.T, dir string) *qemu.Guest {
	t.Helper()
	kernel, disk := os.Getenv("SANDBOX_TEST_VM_KERNEL"), os.Getenv("SANDBOX_TEST_VM_DISK")
	require.True(t, kernel != "" && disk != "", `the guest is not named: run "make test-vm"`)
	guest, err := qemu.New(kernel, disk, dir)
	require.NoError(t, err)
	return guest
}

func moveInto(t *testing.T, guest *qemu.Guest, namespace string) *machine {
	t.Helper()
	m := &machine{Guest: guest, t: t, namespace: namespace}
	t.Cleanup(func() {
		if t.Failed() {
			m.logDiagnostics()
		}
	})
	if !m.On() {
		m.boot()
	}
	// A container that is charged for its own program thrashes at its memory limit instead of dying.
	m.sh(`mkdir -p -m 777 "$SHARED"; cat /usr/local/share/rootfs/workload >/dev/null`)
	return m
}

func notShort(t *testing.T) {
	if testing.Short() {
		t.Skip("not in the short selection; make test-vm runs it")
	}
}

func (m *machine) boot() {
	m.t.Helper()
	require.NoError(m.t, m.Boot())
}

func (m *machine) start(script string, timeout time.Duration) error {
	return m.Start(fmt.Sprintf("export CONTAINERD_NAMESPACE=%s SHARED=/srv/%[1]s RUNTIME=%s IMAGE=%s\n%s%s",
		m.namespace, harness.Runtime(), harness.Image, prelude, script), timeout)
}

func (m *machine) try(script string, timeout time.Duration) (string, error) {
	if err := m.start(script, timeout); err != nil {
		return "", err
	}
	var stdout strings.Builder
	err := m.Wait(&stdout)
	return strings.TrimSpace(stdout.String()), err
}

// sh runs a script, which must succeed, and returns its output.
func (m *machine) sh(format string, args ...any) string {
	m.t.Helper()
	script := fmt.Sprintf(format, args...)
	stdout, err := m.try(script, patience)
	require.NoError(m.t, err, "%s\n%s", script, stdout)
	return stdout
}

// pid returns the pid of a task that is running.
func (m *machine) pid(id string) string {
	m.t.Helper()
	pid := m.sh(`ctr tasks list | awk '$1 == "%s" && $3 == "RUNNING" { print $2 }'`, id)
	require.NotEmpty(m.t, pid, "%s is not running", id)
	return pid
}

// remove waits for a task, and deletes it and its container. It returns the exit code that containerd reports.
func (m *machine) remove(id string) string {
	m.t.Helper()
	return m.sh(`probe remove $CONTAINERD_NAMESPACE %s`, id)
}

// requireNoShims waits until our processes have followed the last container.
func (m *machine) requireNoShims() {
	m.t.Helper()
	m.sh(`none() { ! pgrep -f '^[^ ]*containerd-shim-' >/dev/null; }; await none`)
}

// records returns the namespace's runs by ID, in a ledger in which no record is damaged.
func (m *machine) records() map[string]ledger.Record {
	m.t.Helper()
	return m.recordsIn("/var/lib/containerd")
}

func (m *machine) recordsIn(containerdRoot string) map[string]ledger.Record {
	m.t.Helper()
	var listing struct {
		Records  []ledger.Record
		Problems []string
	}
	require.NoError(m.t, json.Unmarshal([]byte(m.sh("probe ledger %s %s", containerdRoot, m.namespace)), &listing))
	require.Empty(m.t, listing.Problems)
	records := map[string]ledger.Record{}
	for _, r := range listing.Records {
		require.NotContains(m.t, records, r.ID, "one run has two records")
		records[r.ID] = r
	}
	return records
}

func requireExit(t *testing.T, code uint32, r ledger.Record) {
	t.Helper()
	require.True(t, r.Authoritative(), "the record is not authoritative: %+v", r)
	require.Equal(t, &code, r.ExitCode, "%+v", r)
	require.False(t, r.ExitedAt.Before(r.CreatedAt), "%+v", r)
}

func (m *machine) logDiagnostics() {
	if m.On() {
		state, err := m.try(`set +e; exec 2>&1
			ps -e -o pid,ppid,stat,cgroup:50,args | grep -v ' \[' | cut -c 1-200
			tail -n 40 /run/containerd/containerd.sock.sandbox/*/log
			journalctl --boot --no-pager --quiet -o short-monotonic | grep -Ev 'level=info| kernel: |^ +[a-z]|systemd\[1\]: (Listening|Reached)' | tail -n 40 | cut -c 1-400`, time.Minute)
		m.t.Logf("the guest's state (%v):\n%s", err, state)
	}
	lines := strings.Split(m.Console(), "\n")
	m.t.Logf("the guest's console:\n%s", strings.Join(lines[max(0, len(lines)-30):], "\n"))
}
