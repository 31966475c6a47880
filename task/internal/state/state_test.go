package state

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
)

func readGolden[T Task | Process](t *testing.T, name string) *T {
	t.Helper()
	content, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	v, err := Decode[T](content)
	require.NoError(t, err)
	return v
}

// Running keepers and bundles hold these. The files are never to be changed.
func TestFormat1IsRead(t *testing.T) {
	at := func(second, nano int) time.Time { return time.Date(2026, 1, 2, 3, 4, second, nano, time.UTC) }
	assert.Equal(t, &Task{
		Namespace: "k8s.io", ID: "web", RunID: "000102030405060708090a0b0c0d0e0f", Name: "nginx", Bundle: "/run/b/web",
		BootID: "boot", CreatedAt: at(5, 6),
		Keeper: proc.Identity{Pid: 10, StartTicks: 11, Namespace: 12}, KeeperSocket: "/run/containerd/s/1",
		Runtime: runtime.OCI{
			Path: "/bin/runc", Root: "/run/containerd/runc/k8s.io",
			SystemdCgroup: true, NoPivotRoot: true, NoNewKeyring: true, CriuWorkPath: "/w", Native: true,
		},
		IoUID: 1, IoGID: 2, SpoolLimit: 3, LedgerDir: "/l", SharesPids: true, CgroupsPath: "/g", Checkpoint: "/c", ParentCheckpoint: "/p",
		HasRootfs: true, Failure: &Failure{Code: 2, Message: "no"},
		Cgroup: runtime.Cgroup{Unified: "/u", Controllers: map[string]string{"memory": "/m"}}, OwnCgroup: true,
		OOM: OOM{Before: 1, Reported: 3, Survived: 2, ParentBefore: 4, KillSent: true},
		Init: Process{Status: Stopped, Call: 5, Name: "4", Pid: 20, StartedAt: at(6, 0), Exit: &Ending{
			Code: new(uint32(137)), Signal: 9, At: at(7, 0), Source: ledger.SourceWait,
			OOMKilled: true, OOMKills: 2, CPUTime: time.Second, PeakMemory: 4096,
		}},
		InitIdentity: proc.Identity{Pid: 20, StartTicks: 21, Namespace: 12}, Recorded: true, Salvaged: true,
	}, readGolden[Task](t, "task-format1.json"))

	assert.Equal(t, &Process{
		ExecID: "probe", Status: Starting, Call: 9, Name: "9", SpecFile: "/run/b/web/sandbox-shim/8.json",
		Stdio: Stdio{Stdin: "/i", Stdout: "/o", Stderr: "/e", Terminal: true}, StdinClosed: true,
	}, readGolden[Process](t, "exec-format1.json"))
}

func TestUnreadableStateIsNamed(t *testing.T) {
	for input, want := range map[string]string{
		`{"format":2,"state":[]}`:     "format 2",
		`{"format":1,"state":{"id":"`: "damaged",
		`{}`:                          "damaged",
		``:                            "damaged",
	} {
		_, err := Decode[Task]([]byte(input))
		assert.ErrorContains(t, err, want, input)
	}
}

func TestWhoseOOMKill(t *testing.T) {
	const sigkill, exit137 = uint32(unix.SIGKILL), 137 << 8
	for name, c := range map[string]struct {
		status uint32
		known  OOM
		count  string
		killed bool
		kills  uint64
	}{
		"init's":                         {sigkill, OOM{}, "1", true, 1},
		"init's after a child's":         {sigkill, OOM{Reported: 1, Survived: 1}, "2", true, 2},
		"a child's that init passes on":  {exit137, OOM{}, "1", false, 1},
		"a child's, then an outside one": {sigkill, OOM{Reported: 1, Survived: 1}, "1", false, 1},
		"a child's, then a client's":     {sigkill, OOM{KillSent: true}, "1", false, 1},
		"an earlier container's":         {sigkill, OOM{Before: 3, Reported: 3}, "3", false, 0},
	} {
		task := Task{OwnCgroup: true, Cgroup: runtime.Cgroup{Unified: "/gone"}, OOM: c.known}
		e := Observed(&wire.Exited{WaitStatus: c.status})
		task.Account(e, task.Cgroup.Usage([]string{"oom 9\noom_kill " + c.count + "\n", "usage_usec 1500\n", "4096\n"}), nil)
		assert.Equal(t, c.killed, e.OOMKilled, name)
		assert.Equal(t, c.kills, e.OOMKills, name)
		assert.EqualValues(t, 137, e.ExitStatus(), name)
		assert.Equal(t, 1500*time.Microsecond, e.CPUTime, name)
		assert.EqualValues(t, 4096, e.PeakMemory, name)
	}
}

// A server of format 1 knows only that format's statuses.
func TestStatusesAreStoredInTheWordsOfFormat1(t *testing.T) {
	format1 := []Status{Creating, Created, Starting, Running, Pausing, Paused, Stopped, Deleted}
	for status := range transitions {
		assert.Contains(t, format1, status.Stored())
	}

	task, err := Decode[Task](Encode(&Task{Failure: &Failure{Message: "no"}, Init: Process{Status: Undoing}}))
	require.NoError(t, err)
	assert.Equal(t, Undoing, task.Init.Status)
	exec, err := Decode[Process](Encode(&Process{Status: Aborted, Exit: Unknown(time.Now())}))
	require.NoError(t, err)
	assert.Equal(t, Aborted, exec.Status)
}

// The left side is what the releases have stored.
func TestFlagsOfFormat1BecomeStatuses(t *testing.T) {
	for fields, want := range map[string]Status{
		`"init":{"status":"creating"}`:                             Mounting,
		`"init":{"status":"creating"},"failure":{}`:                Unmounting,
		`"init":{"status":"creating"},"mounted":true`:              Creating,
		`"init":{"status":"creating"},"mounted":true,"failure":{}`: Undoing,
		`"init":{"status":"stopped"}`:                              Stopped,
		`"init":{"status":"stopped","withheld":true}`:              Withheld,
		`"init":{"status":"stopped"},"recovery":"reboot"`:          Recovered,
		`"init":{"status":"deleted","call":4}`:                     Deleted,
		`"init":{"status":"deleted"}`:                              Tombstone,
	} {
		task, err := Decode[Task]([]byte(`{"format":1,"state":{` + fields + `}}`))
		require.NoError(t, err)
		assert.Equal(t, want, task.Init.Status, fields)
		assert.Contains(t, string(Encode(task)), `"status":"`+string(want.Stored())+`"`)
		again, err := Decode[Task](Encode(task))
		require.NoError(t, err)
		assert.Equal(t, task, again, fields)
	}
}
