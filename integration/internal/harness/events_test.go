package harness

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// A client may not have noticed yet that its containerd has ended.
func TestRecordingThatBeginsOnAnOldConnectionReachesTheNextContainerd(t *testing.T) {
	f := New(t, Options{})
	f.Down(syscall.SIGTERM)
	plain := f.Node.Node
	require.NoError(t, plain.StartContainerd(f.Ctx))
	stop := f.Events.record(f.Client)
	require.NoError(t, plain.StopContainerd(f.Ctx, syscall.SIGTERM))

	require.NoError(t, plain.StartContainerd(f.Ctx))
	f.stopRecording.Store(&stop)
	require.NoError(t, f.SyncEvents(f.Ctx))
}
