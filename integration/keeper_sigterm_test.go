package integration

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// leavingTime is far longer than a keeper at rest takes to leave at shutdown.
const leavingTime = 1500 * time.Millisecond

// pretendSystemd gives the node's init a name, and systemctl the state to report.
func pretendSystemd(f *harness.Fixture, name, state string) {
	f.T.Helper()
	comm := filepath.Join(f.Dir, "comm")
	f.Must(os.WriteFile(comm, []byte(name+"\n"), 0o644))
	f.Must(f.Mount(comm, "/proc/1/comm", "", syscall.MS_BIND, ""))
	// The SIGTERM that stops a unit also reaches a process that has only just started in it.
	script := `mkdir "$0.asked" 2>/dev/null && kill -TERM $$; [ "$*" = is-system-running ] && echo ` + state
	f.Must(harness.InstallScript(script, filepath.Join(f.BinDir(), "systemctl")))
}

func TestKeeperLeavesItsTasksOnlyAtShutdown(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		init, systemdState string
		oldServer          bool
		signalled          string // in order
		leaves             bool
	}{
		"keeper alone":             {signalled: "keeper"},
		"server alone":             {signalled: "server"},
		"keeper, then server":      {signalled: "keeper server", leaves: true},
		"server, then keeper":      {signalled: "server keeper", leaves: true},
		"server of version 1":      {signalled: "keeper", oldServer: true, leaves: true},
		"systemd is running":       {signalled: "server keeper server", init: "systemd", systemdState: "running"},
		"systemd is stopping":      {signalled: "keeper", init: "systemd", systemdState: "stopping", leaves: true},
		"systemd's shutdown stage": {signalled: "keeper", init: "systemd-shutdow", leaves: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			if c.init != "" {
				pretendSystemd(f, c.init, c.systemdState)
			}
			k := startLoneKeeper(f)
			k.holdTask()
			if c.oldServer {
				k.welcome(nil)
			} else {
				k.welcome(wire.TaskRules())
			}
			for rest := strings.Fields(c.signalled); len(rest) > 0; rest = rest[1:] {
				if rest[0] == "server" {
					k.send(&wire.ShuttingDown{})
				} else {
					f.Must(f.Signal(k.pid, syscall.SIGTERM))
				}
				if len(rest) > 1 && rest[0] == "server" {
					k.sync()
				} else if len(rest) > 1 {
					f.Eventually("the keeper has the signal", func() bool { return strings.Contains(k.log.String(), "got SIGTERM") })
				}
			}

			if c.leaves {
				awaitReport[*wire.Terminating](k)
				f.Must(f.AwaitEnd(f.Ctx, k.pid))
			} else {
				time.Sleep(leavingTime)
				require.True(t, f.Alive(k.pid))
			}
		})
	}
}

func TestStraySIGTERMCostsNoExit(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*harness.Fixture){
		"without systemd": func(*harness.Fixture) {},
		"with systemd":    func(f *harness.Fixture) { pretendSystemd(f, "systemd", "running") },
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			prepare(f)
			task := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
			f.Must(f.Signal(shimPidOf(f, "job"), syscall.SIGTERM))
			endNow(f, "go", task)
			time.Sleep(leavingTime)
			require.EqualValues(t, 42, f.Status(task).ExitStatus)
			requireExit(f, task, 42)
		})
	}
}
