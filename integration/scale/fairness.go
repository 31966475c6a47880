package main

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/typeurl/v2"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const (
	// floodCallers is enough calls in flight for a pod to make events faster than containerd takes them.
	floodCallers = 64
	// neighbours is the number of other pods, which exit at even intervals during the flood.
	neighbours = 4
)

// measureFairness shows how long one pod's events make another's wait.
func measureFairness(ctx context.Context, calls int) error {
	columns := []string{"Shim", "All calls, ms"}
	for i := range neighbours {
		columns = append(columns, fmt.Sprint("After ", calls*(i+1)/neighbours))
	}
	printHeader(fmt.Sprintf("Exec calls in one pod, %d at once. Milliseconds from the exit of another pod's container to its event:", floodCallers), columns...)
	for _, shim := range []struct{ name, runtime string }{{"ours", ""}, {"stock", harness.StockRuntime}} {
		err := onNode(ctx, func(ctx context.Context, n *harness.Node) error {
			took, delays, err := floodWithExecs(ctx, n, shim.runtime, calls)
			if err != nil {
				return err
			}
			row := []any{shim.name, took.Milliseconds()}
			for _, delay := range delays {
				row = append(row, delay.Milliseconds())
			}
			printRow(row...)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// floodWithExecs returns how long the calls took, and the delay of each neighbour's exit event.
func floodWithExecs(ctx context.Context, n *harness.Node, runtime string, calls int) (took time.Duration, delays [neighbours]time.Duration, err error) {
	var tasks [neighbours]containerd.Task
	for i := range tasks {
		if tasks[i], err = startIdle(ctx, n, fmt.Sprint("neighbour-", i), runtime); err != nil {
			return 0, delays, err
		}
	}
	if _, err := startIdle(ctx, n, "busy", runtime); err != nil {
		return 0, delays, err
	}
	shim, err := n.DialShim("busy")
	if err != nil {
		return 0, delays, err
	}
	defer shim.Close()
	spec, err := typeurl.MarshalAnyToProto(harness.ProcessSpec("exit 0"))
	if err != nil {
		return 0, delays, err
	}

	ctx, cancel := context.WithTimeout(ctx, 10*harness.Patience())
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	for i, task := range tasks {
		await := watchExit(ctx, n, task.ID())
		group.Go(func() (err error) {
			delays[i], err = await()
			return err
		})
	}
	group.Go(func() error {
		began := time.Now()
		for i, task := range tasks {
			err := each(calls*i/neighbours, calls*(i+1)/neighbours, floodCallers, func(call int) error {
				_, err := shim.Exec(ctx, &taskapi.ExecProcessRequest{ID: "busy", ExecID: fmt.Sprint("e", call), Spec: spec})
				return err
			})
			if err != nil {
				return err
			}
			// A signal from outside reaches the container at once, however busy its shim is.
			if err := n.Signal(int(task.Pid()), syscall.SIGKILL); err != nil {
				return err
			}
		}
		took = time.Since(began)
		return nil
	})
	err = group.Wait()
	return took, delays, err
}

// watchExit subscribes to a container's exit event. Its result waits for the event, and says how late it was.
func watchExit(ctx context.Context, n *harness.Node, id string) func() (time.Duration, error) {
	envelopes, failure := n.Client.Subscribe(ctx, fmt.Sprintf(`topic=="/tasks/exit",event.container_id==%q`, id))
	return func() (time.Duration, error) {
		select {
		case envelope := <-envelopes:
			var exit events.TaskExit
			err := typeurl.UnmarshalTo(envelope.Event, &exit)
			return time.Since(exit.GetExitedAt().AsTime()), err
		case err := <-failure:
			return 0, fmt.Errorf("wait for the exit event of %s: %w", id, err)
		}
	}
}
