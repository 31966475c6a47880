// Demo lets a container exit 42 while containerd is down, under containerd's
// own shim and under this one, and prints what containerd then says of each.
// It uses a throwaway containerd in private namespaces.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/version"
)

const (
	exitCode = 42
	// outage sets the moment of the exit visibly apart from that of the restart.
	outage = 2 * time.Second
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	node, err := harness.Start(ctx, harness.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, node.Close()) }()
	say("started a throwaway containerd")

	stock, err := start(ctx, node, "stock", harness.StockRuntime)
	if err != nil {
		return err
	}
	ours, err := start(ctx, node, "sandbox", version.RuntimeName)
	if err != nil {
		return err
	}

	if err := node.StopContainerd(syscall.SIGKILL); err != nil {
		return err
	}
	say("killed containerd")
	if err := errors.Join(node.Trigger("exit"), node.AwaitEnd(ctx, int(stock.Pid())), node.AwaitEnd(ctx, int(ours.Pid()))); err != nil {
		return err
	}
	say("both containers exited with code %d", exitCode)
	time.Sleep(outage)
	restarted := time.Now()
	if err := node.StartContainerd(ctx); err != nil {
		return err
	}
	say("started containerd again")

	_, _ = report(ctx, harness.StockRuntime, stock)
	exit, err := report(ctx, version.RuntimeName, ours)
	if err != nil || exit.Code != exitCode || exit.At.IsZero() || exit.At.After(restarted) {
		return fmt.Errorf("the exit was lost\n%s", node.Diagnostics())
	}

	if err := node.RemoveContainers(ctx); err != nil {
		return err
	}
	history, err := node.Command(ctx, "sandboxctl", "exits").Output()
	if err != nil {
		return err
	}
	fmt.Printf("\nAfter the container is deleted, sandboxctl exits still has it:\n%s", history)
	return nil
}

func start(ctx context.Context, node *harness.Node, id, runtime string) (containerd.Task, error) {
	container, err := node.NewContainer(ctx, harness.Container{ID: id, Runtime: runtime, Steps: fmt.Sprint("await exit exit ", exitCode)})
	if err != nil {
		return nil, err
	}
	task, err := container.NewTask(ctx, cio.NullIO)
	if err != nil {
		return nil, err
	}
	if err := task.Start(ctx); err != nil {
		return nil, err
	}
	say("started a container under %s", runtime)
	return task, nil
}

func report(ctx context.Context, runtime string, task containerd.Task) (harness.Exit, error) {
	exit, err := harness.Wait(ctx, task)
	fmt.Printf("\ntask.Wait under %s\n  code   %d\n  time   %s\n  error  %v\n", runtime, exit.Code, exit.At.Format(time.DateTime+".000"), err)
	return exit, err
}

func say(format string, args ...any) {
	fmt.Println(time.Now().UTC().Format(time.TimeOnly+".000"), fmt.Sprintf(format, args...))
}
