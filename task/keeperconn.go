package task

import (
	"os"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
)

// keeperConn is the sending side of the connection to a keeper.
//
// A commit that finds the socket full waits in the server's memory, and a crash would lose it.
// The next server would then know nothing of what followed from it. So a pod's
// disk work waits until its earlier commits are in the socket.
type keeperConn struct {
	identity proc.Identity
	env      disk.Env
	conn     *os.File
	sender   *wire.Sender
	disk     *disk.Client
}

func (k *keeperConn) Send(frame wire.Frame) { k.sender.Write(frame.Append) }
func (k *keeperConn) Close()                { _ = k.conn.Close() }

// Do does a pod's disk work.
func (k *keeperConn) Do(request disk.Request, report func(disk.Reply)) {
	request.Env = k.env
	k.sender.AfterSent(func(sent bool) {
		if sent {
			k.disk.Do(request, report)
		}
	})
}
