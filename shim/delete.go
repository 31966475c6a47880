package shim

import (
	"context"
	"os"
	"strings"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/unixsock"
	"github.com/sandboxshim/sandboxshim/task"
)

// deleteTask cleans up the task in the working directory and prints its exit.
// containerd runs it when it has lost a shim, and after every ordinary Delete.
func deleteTask(ctx context.Context, in invocation) error {
	if err := in.validate(); err != nil {
		return err
	}
	exit, socket := task.Salvage(ctx, in.namespace, in.id)
	if socket != "" {
		tellKeeper(ctx, socket, in.id)
	} else if address, err := os.ReadFile(addressFile); err == nil {
		socket = strings.TrimPrefix(string(address), "unix://")
	}
	if _, err := os.Stat(socket); err == nil {
		_ = unixsock.WithoutStale(socket, func() error { return nil })
	}

	reply, err := proto.Marshal(exit)
	if err == nil {
		_, err = os.Stdout.Write(reply)
	}
	return err
}

// tellKeeper tells a keeper that is alive after all. Its server then finds the task cleaned up.
func tellKeeper(ctx context.Context, socket, id string) {
	ctx, cancel := context.WithTimeout(ctx, timeouts.TellKeeper)
	defer cancel()
	if client, err := dialKeeper(socket); err == nil {
		defer client.Close()
		_, _ = taskapi.NewTTRPCTaskClient(client).Delete(ctx, &taskapi.DeleteRequest{ID: id})
	}
}
