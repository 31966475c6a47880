// Demo lets a container exit 42 while containerd is down, under containerd's
// own shim and under this one, and prints what containerd then says of each.
// It then runs a controller whose context ends while it waits, without package
// steady and with it. It uses a throwaway containerd in private namespaces.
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

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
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

	stock, err := start(ctx, node, "stock", harness.StockRuntime, "exit")
	if err != nil {
		return err
	}
	ours, err := start(ctx, node, "sandbox", version.RuntimeName, "exit")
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

	fmt.Println("\nA controller calls task.Wait with a context that then ends, and cleans up when the Wait returns.")
	if err := showCancelledContext(ctx, node, "plain", false); err != nil {
		return err
	}
	return showCancelledContext(ctx, node, "steady", true)
}

func showCancelledContext(ctx context.Context, node *harness.Node, id string, steady bool) error {
	fmt.Println()
	task, err := start(ctx, node, id, version.RuntimeName, id)
	if err != nil {
		return err
	}
	controller, err := node.StartController(ctx, harness.ControllerPath(), "-cancel", fmt.Sprint("-ignore-cancel=", steady), id)
	if err != nil {
		return err
	}
	defer controller.Close()
	heading := "task.Wait as it is"
	if steady {
		heading = "task.Wait with steady.DialOptions(steady.IgnoreCancel())"
		say("the context has ended; the container works on for %v", outage)
		time.Sleep(outage)
		if err := node.Trigger(id); err != nil {
			return err
		}
	} else {
		say("the context has ended")
	}
	exit, waitErr := controller.Next()
	printExit(heading, exit, waitErr)
	if err := errors.Join(controller.Wait(), node.AwaitEnd(ctx, int(task.Pid()))); err != nil {
		return err
	}
	if steady && (waitErr != nil || exit.Code != exitCode) {
		return errors.New("the exit was lost")
	}
	history, err := node.Command(ctx, "sandboxctl", "exits", id).Output()
	fmt.Printf("What became of the container:\n%s", history)
	return err
}

func start(ctx context.Context, node *harness.Node, id, runtime, trigger string) (containerd.Task, error) {
	task, err := node.Run(ctx, harness.Container{ID: id, Runtime: runtime, Steps: fmt.Sprintf("await %s exit %d", trigger, exitCode)})
	if err != nil {
		return nil, err
	}
	say("started a container under %s", runtime)
	return task, nil
}

func report(ctx context.Context, runtime string, task containerd.Task) (harness.Exit, error) {
	exit, err := harness.Wait(ctx, task)
	printExit("task.Wait under "+runtime, exit, err)
	return exit, err
}

func printExit(heading string, exit harness.Exit, err error) {
	fmt.Printf("\n%s\n  code   %d\n  time   %s\n  error  %v\n", heading, exit.Code, exit.At.Format(time.DateTime+".000"), err)
}

func say(format string, args ...any) {
	fmt.Println(time.Now().UTC().Format(time.TimeOnly+".000"), fmt.Sprintf(format, args...))
}
