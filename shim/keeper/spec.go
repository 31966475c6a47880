package keeper

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// writeSpec writes an exec's spec, if the launch has one, and checks the paths that the server has not.
// Launches take turns at it, so that a hung file system takes one thread, and not one for each health probe.
func (k *keeper) writeSpec(m *wire.Launch, cancel <-chan struct{}) wire.Result {
	if m.SpecFile == "" {
		return wire.Result{}
	}
	select {
	case k.specTurn <- struct{}{}:
		defer func() { <-k.specTurn }()
	case <-cancel:
		return resultOf(errInterrupted)
	}
	_, err := os.Stat(m.Run.Path)
	if err == nil && m.Stdio.SpoolLimit > 0 {
		_, err = os.Stat(m.Stdio.SpoolDir)
	}
	if err == nil {
		err = os.WriteFile(m.SpecFile, m.Spec, 0o600)
	}
	result := resultOf(err)
	if errors.Is(err, unix.ENOENT) {
		result.Fault = wire.FaultMissing
	}
	return result
}
