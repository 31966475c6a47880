package main

import (
	"context"
	"errors"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// cancelWaits leaves Waits that their caller has given up, as a controller does that waits at every reconcile.
// Every other one has a deadline. It returns once the shim has them all.
func cancelWaits(ctx context.Context, shim *harness.Shim, id string, count int) error {
	plain, cancel := context.WithCancel(context.WithoutCancel(ctx))
	cancel()
	timed, cancel := context.WithTimeout(plain, time.Hour)
	cancel()
	for i := range count {
		// ttrpc sends a request before it looks at the context.
		if _, err := shim.Wait([]context.Context{plain, timed}[i%2], &taskapi.WaitRequest{ID: id}); !errors.Is(err, context.Canceled) {
			return errors.Join(errors.New("a Wait was not canceled"), err)
		}
	}
	_, err := shim.Stats(ctx, &taskapi.StatsRequest{ID: id})
	return err
}

func measureWaits(ctx context.Context, n *harness.Node, waits int) error {
	shims, stock, err := dialBothShims(ctx, n)
	for _, shim := range shims {
		defer shim.Close()
	}
	if err != nil {
		return err
	}
	printHeader("Canceled Waits for one task. Anonymous memory in KiB, and milliseconds from a kill of the server to an answer:",
		"Waits", "Keeper", "Server", "Stock shim", "Answer")
	return inStages(waits, []int{1, 10, 100}, func(from, to int) (err error) {
		for id, shim := range shims {
			err = errors.Join(err, cancelWaits(ctx, shim, id, to-from))
		}
		return err
	}, func(done int) error {
		keeper, server, err := shimUsage(n)
		theirs, stockErr := usageOf(n, stock)
		began := time.Now()
		if err := errors.Join(err, stockErr, n.KillServer(ctx)); err != nil {
			return err
		}
		_, err = shims["ours"].Stats(ctx, &taskapi.StatsRequest{ID: "ours"})
		printRow(done, keeper.anonymousKiB, server.anonymousKiB, theirs.anonymousKiB, time.Since(began).Milliseconds())
		return err
	})
}
