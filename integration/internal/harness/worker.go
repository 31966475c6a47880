package harness

import (
	"context"
	"fmt"
)

// WorkerPid waits until the server has its worker, the child that does its disk work, and returns its pid.
// A stopped worker does not count.
func (n *Node) WorkerPid(ctx context.Context) (pid int, err error) {
	server, err := n.ServerPid(ctx)
	if err != nil {
		return 0, err
	}
	err = Until(ctx, func() error {
		workers := n.find(func(p Process) bool {
			return p.Parent == server && p.State != 'T' && p.Args[len(p.Args)-1] == "worker"
		})
		if len(workers) != 1 {
			return fmt.Errorf("want one worker of server %d, have %v", server, workers)
		}
		pid = workers[0].Pid
		return nil
	})
	return pid, err
}
