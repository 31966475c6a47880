package keeper

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

func TestALaunchNamesAMissingPathBeforeItDoesAnything(t *testing.T) {
	k, dir := &keeper{specTurn: make(chan struct{}, 1)}, t.TempDir()
	gone, spec := filepath.Join(dir, "gone"), filepath.Join(dir, "spec")
	for _, m := range []*wire.Launch{
		{SpecFile: spec, Run: wire.Run{Path: gone}},
		{SpecFile: spec, Run: wire.Run{Path: os.Args[0]}, Stdio: wire.Stdio{SpoolDir: gone, SpoolLimit: 1}},
		{SpecFile: filepath.Join(gone, "spec"), Run: wire.Run{Path: os.Args[0]}},
	} {
		assert.Equal(t, wire.FaultMissing, k.launch(m, nil).Fault)
		assert.NoFileExists(t, spec)
	}
}

// Opening a FIFO that has no reader blocks, as a write to a frozen file system does.
func TestLaunchesBehindAStuckOneCanBeInterrupted(t *testing.T) {
	k := &keeper{specTurn: make(chan struct{}, 1)}
	m := &wire.Launch{SpecFile: filepath.Join(t.TempDir(), "spec"), Spec: []byte("{}"), Run: wire.Run{Path: os.Args[0]}}
	require.NoError(t, unix.Mkfifo(m.SpecFile, 0o600))
	stuck, interrupted := make(chan wire.Result), make(chan struct{})
	go func() { stuck <- k.writeSpec(m, nil) }()
	require.Eventually(t, func() bool { return len(k.specTurn) == 1 }, time.Minute, time.Millisecond)

	close(interrupted)
	assert.Equal(t, wire.FaultInterrupted, k.launch(m, interrupted).Fault)
	written, err := os.ReadFile(m.SpecFile)
	require.NoError(t, err)
	assert.Equal(t, m.Spec, written)
	assert.Equal(t, wire.FaultNone, (<-stuck).Fault)
}
