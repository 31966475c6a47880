package server

import (
	"os"

	"github.com/sandboxshim/sandboxshim/internal/proc"
	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/unixsock"
)

// removeSocketIfKilled removes the socket that a killed keeper has left. The shim's
// delete command does that too, but a keeper outlives its last task's by a moment.
func removeSocketIfKilled(pid int, path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeSocket {
		return
	}
	if keeper, err := proc.Identify(pid); err != nil || keeper.Ends(timeouts.KeeperDeath) {
		_ = unixsock.WithoutStale(path, func() error { return nil })
	}
}
