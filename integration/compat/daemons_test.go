//go:build compat

package compat

import (
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func requireVersion(f *harness.Fixture, daemon string) {
	f.T.Helper()
	v, err := f.Client.Version(f.Ctx)
	f.Must(err)
	require.Contains(f.T, v.Version, map[string]string{v17: "1.7.", v20: "2.0.", current: "2.4."}[daemon])
}

func TestOlderContainerdKeepsAnExit(t *testing.T) {
	t.Parallel()
	for name, daemons := range map[string]struct{ before, after string }{
		"1.7":        {v17, v17},
		"2.0":        {v20, v20},
		"1.7 to 2.4": {v17, current},
		"2.0 to 2.4": {v20, current},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := harness.New(t, harness.Options{Containerd: tool(t, daemons.before)})
			requireVersion(f, daemons.before)
			alone := f.Run(harness.Container{ID: "alone", Steps: "await go exit 42"}, nil)
			survivor := f.Run(harness.Container{ID: "survivor", Pod: "pod", Steps: "await later exit 7"}, nil)
			member := f.Run(harness.Container{ID: "member", Pod: "pod", Steps: "await go exit 43"}, nil)
			exec := f.Exec(survivor, "e", "await go exit 44", nil)

			outage := endDuringOutage(f, syscall.SIGKILL, int(alone.Pid()), int(member.Pid()), int(exec.Pid()))
			f.SetContainerd(tool(t, daemons.after))
			f.Up()
			requireVersion(f, daemons.after)
			f.AwaitEvent("/tasks/exit", "alone", "")
			f.Restart(syscall.SIGTERM)

			for code, process := range map[uint32]containerd.Process{42: alone, 43: member, 44: exec} {
				exit := f.Wait(process)
				assert.Equal(t, code, exit.Code)
				outage.assertHolds(t, exit.At)
				assert.Equal(t, exit, f.Delete(process))
			}

			// The pod that the first daemon started takes the second one's work.
			assert.Equal(t, containerd.Running, f.Status(survivor).Status)
			assert.EqualValues(t, 5, f.Wait(f.Exec(survivor, "late", "exit 5", nil)).Code)
			assert.EqualValues(t, 6, f.Wait(f.Run(harness.Container{ID: "newcomer", Pod: "pod", Steps: "exit 6"}, nil)).Code)
			f.Must(f.Trigger("later"))
			assert.EqualValues(t, 7, f.Wait(survivor).Code)
			assert.Equal(t, new(uint32(42)), f.Record("alone").ExitCode)
		})
	}
}
