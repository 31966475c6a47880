package integration

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

// Without systemd, "sandboxctl recover || true" leaves no other trace of a failure.
func TestDoctorSaysThatRecoverFailed(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	path := ledgerfile.Dir(f.LedgerDir()).Record(ledgerfile.KeyOf(f.Record("job")))
	f.Must(f.Reboot())
	f.Must(os.Truncate(path, 100))
	require.Error(t, f.RecoverCommand().Run())
	f.Up()
	out, _ := f.Command(f.Ctx, "sandboxctl", "doctor", "--no-records").Output()
	assert.Regexp(t, `(?m)^warn +recover .* failed .*could not be put back`, string(out))

	f.Down(syscall.SIGTERM)
	f.Must(os.Remove(path))
	f.Recover()
	f.Up()
	out, _ = f.Command(f.Ctx, "sandboxctl", "doctor", "--no-records").Output()
	assert.NotRegexp(t, `(?m)^warn +recover .* failed`, string(out))
}

// A script that starts both at once can run recover when containerd has its database, and does not listen yet.
func TestDoctorDoesNotCountARecoverThatCameTooLate(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Down(syscall.SIGTERM)
	unlock, err := filelock.LockPath(filepath.Join(f.Root(), "io.containerd.metadata.v1.bolt", "meta.db"))
	f.Must(err)
	out, err := f.RecoverCommand().Output()
	unlock()
	f.Must(err)
	require.Contains(t, string(out), "already running")
	f.Up()
	out, _ = f.Command(f.Ctx, "sandboxctl", "doctor", "--no-records").Output()
	assert.Regexp(t, `(?m)^warn +recover `, string(out))
}
