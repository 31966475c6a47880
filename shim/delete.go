package shim

import (
	"context"
	"os"
	"strings"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/task"
)

// deleteTask cleans up the task in the working directory and prints its exit.
// containerd runs it when it has lost a shim, and after every ordinary Delete.
func deleteTask(ctx context.Context, in invocation) error {
	if err := in.validate(); err != nil {
		return err
	}
	exit, socket, err := task.Salvage(ctx, in.namespace, in.id, stdoutIsUnread)
	if err != nil {
		return err
	}
	if socket != "" {
		tellKeeper(ctx, socket, in.id)
	} else if address, err := os.ReadFile(addressFile); err == nil {
		socket = strings.TrimPrefix(string(address), "unix://")
	}
	if _, err := os.Stat(socket); err == nil {
		unixsock.RemoveStale(socket)
	}

	reply, err := proto.Marshal(exit)
	if err == nil {
		_, err = os.Stdout.Write(reply)
	}
	return err
}

// stdoutIsUnread reports whether stdout is a pipe that has lost its reader.
func stdoutIsUnread() bool {
	stdout := []unix.PollFd{{Fd: int32(unix.Stdout)}}
	_, _ = unix.Poll(stdout, 0)
	return stdout[0].Revents&unix.POLLERR != 0
}

// tellKeeper tells a keeper that is alive after all. Its server then finds the task cleaned up.
func tellKeeper(ctx context.Context, socket, id string) {
	ctx, cancel := context.WithTimeout(ctx, timeouts.KeeperReply)
	defer cancel()
	if client, err := dialKeeper(socket); err == nil {
		defer client.Close()
		_, _ = taskapi.NewTTRPCTaskClient(client).Delete(ctx, &taskapi.DeleteRequest{ID: id})
	}
}
