//go:build vm

package vm

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/vm/internal/qemu"
	"github.com/sandboxshim/sandboxshim/ledger"
)

const rootlessRoot = "/home/user/.local/share/containerd"

// asUser is sh for the guest's unprivileged user.
func (m *machine) asUser(format string, args ...any) string {
	m.t.Helper()
	return m.sh(`cd /home/user
		export HOME=$PWD USER=user XDG_RUNTIME_DIR=/run/user/1000 DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1000/bus
		exec setpriv --reuid user --regid user --init-groups sh -euc %s`, qemu.Quote(prelude+fmt.Sprintf(format, args...)))
}

// answers waits for the user's containerd.
const answers = `answers() { nerdctl ps >/dev/null 2>&1; }; await answers`

// startRootless starts the user's containerd, and gives it the test image.
func (m *machine) startRootless() {
	m.t.Helper()
	m.sh(`mkdir -p /etc/ssl
		modprobe tun; chmod 666 /dev/net/tun
		systemctl start systemd-logind; loginctl enable-linger user; systemctl start user@1000`)
	m.asUser(`systemctl --user start containerd; ` + answers + `; probe image | nerdctl load >/dev/null`)
}

// crun puts the container in a cgroup below its scope, and systemd removes both.
func TestRootlessOOMUnderCrun(t *testing.T) {
	notShort(t)
	m := newMachine(t)
	m.sh(`mkdir -p /etc/containerd-shim-sandbox; echo 'binary_name = "crun"' >/etc/containerd-shim-sandbox/config.toml`)
	m.startRootless()
	run := func(name string) (id string) {
		return m.asUser(`nerdctl_run --name %s --memory 32m $IMAGE await %[1]s alloc 128`, name)
	}
	// A stopped keeper and server read nothing before the cgroup is gone.
	end := func(id, name, how string) ledger.Record {
		pid := m.sh(`pgrep -f '^/workload await %s '`, name)
		require.Regexp(t, id+`\.scope/container$`, m.sh(`cat /proc/%s/cgroup`, pid))
		m.sh(`pid=%s; keeper=$(ps -o ppid= -p $pid); scope=/sys/fs/cgroup$(dirname $(cut -d : -f 3 /proc/$pid/cgroup))
			server=$(pgrep -f '^[^ ]*containerd-shim-sandbox-v2 .*serve$')
			kill -STOP $keeper $server; %s; await gone $scope; kill -CONT $server $keeper`, pid, how)
		assert.Equal(t, "137", m.asUser(`nerdctl wait %s; nerdctl rm %[1]s >/dev/null`, name))
		return m.recordsIn(rootlessRoot)[id]
	}
	bystander := run("bystander")
	assert.True(t, end(run("hog"), "hog", `touch $SHARED/hog`).OOMKilled)
	assert.False(t, end(bystander, "bystander", `kill -KILL $pid`).OOMKilled, "it was killed by hand, and only its sibling for lack of memory")
	m.asUser(`systemctl --user stop containerd`)
	m.sh(`rm /etc/containerd-shim-sandbox/config.toml`)
	m.requireNoShims()
}

func TestRootless(t *testing.T) {
	notShort(t)
	m := newMachine(t)
	m.startRootless()
	id := m.asUser(`nerdctl_run --name job $IMAGE echo before mark ready await go echo during exit 42`)
	pid := m.asUser(`await test -e $SHARED/ready; nerdctl inspect --format '{{.State.Pid}}' job`)
	require.Equal(t, "user", m.sh(`ps -o user= -p %s`, pid))
	require.Contains(t, m.sh(`cat /proc/%s/cgroup`, pid), "/user@1000.service/user.slice/nerdctl-"+id+".scope")

	endedBy := m.asUser(`
		touch $XDG_RUNTIME_DIR/outage
		daemon=$(pgrep -u user -f '^/usr/local/bin/containerd$')
		kill $daemon
		await ended $daemon
		touch $SHARED/go
		await gone /proc/%s
		date -u +%%FT%%T.%%NZ
		rm $XDG_RUNTIME_DIR/outage
		`+answers, pid)
	assert.Equal(t, "42", m.asUser(`nerdctl wait job`))
	assert.Contains(t, m.asUser(`nerdctl ps --all --format '{{.Status}}'`), "Exited (42)")
	assert.Equal(t, "before\nduring", m.asUser(`nerdctl logs job`))
	record := m.recordsIn(rootlessRoot)[id]
	requireExit(t, 42, record)
	limit, err := time.Parse(time.RFC3339Nano, endedBy)
	require.NoError(t, err)
	assert.WithinRange(t, record.ExitedAt, record.StartedAt, limit)
	assert.Contains(t, m.asUser(`sandboxctl --root %s exits --json job`, rootlessRoot), `"exit_code":42`)

	// A user cannot read the kernel's log, which helps root to tell an OOM kill.
	hog := m.asUser(`nerdctl_run --name hog --memory 32m $IMAGE alloc 128`)
	assert.Equal(t, "137", m.asUser(`nerdctl wait hog; nerdctl rm hog >/dev/null`))
	assert.True(t, m.recordsIn(rootlessRoot)[hog].OOMKilled)

	// The docs warn that a restart of the unit kills the keepers, whatever the shim.
	id = m.asUser(`nerdctl_run --name victim $IMAGE pause`)
	pid = m.asUser(`nerdctl inspect --format '{{.State.Pid}}' victim`)
	m.asUser(`systemctl --user restart containerd; `+answers+`; await ended %s`, pid)
	record = m.recordsIn(rootlessRoot)[id]
	assert.Equal(t, ledger.SourceShimLost, record.Source, "%+v", record)
	assert.Equal(t, "42", m.asUser(`nerdctl wait job`), "the wrapper runs recover")
	m.asUser(`nerdctl rm job victim; systemctl --user stop containerd`)
	m.requireNoShims()
}
