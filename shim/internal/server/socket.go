package server

import (
	"os"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// removeSocketIfKilled removes the socket that a killed keeper has left. The shim's
// delete command does that too, but a keeper outlives its last task's by a moment.
func removeSocketIfKilled(pid int, path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeSocket {
		return
	}
	if keeper, err := proc.Identify(pid); err != nil || keeper.Ends(timeouts.Stuck) {
		unixsock.RemoveStale(path)
	}
}
