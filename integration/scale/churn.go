package main

import (
	"context"
	"errors"
	"fmt"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// callers is the number of calls in flight on a connection.
const callers = 8

var (
	churnStages  = []int{2, 20, 40, 60, 80, 100}
	churnColumns = []string{"Keeper: anonymous memory, KiB", "threads", "descriptors", "Server: anonymous memory, KiB", "threads", "descriptors", "Files", "bytes"}
)

func printChurn(n *harness.Node, done int, more ...any) error {
	keeper, server, err := shimUsage(n)
	paths, bytes := stateFiles(n)
	printRow(append([]any{
		done, keeper.anonymousKiB, keeper.threads, keeper.descriptors, server.anonymousKiB, server.threads, server.descriptors, len(paths), bytes,
	}, more...)...)
	return err
}

func measureExecs(ctx context.Context, n *harness.Node, execs int) error {
	task, err := startIdle(ctx, n, "host", "")
	if err != nil {
		return err
	}
	printHeader("Execs in one container, two at once. A third have a terminal, a third fail to start, and a sixth are never started:",
		append([]string{"Execs"}, churnColumns...)...)
	return inStages(execs, churnStages,
		func(from, to int) error {
			return each(from, to, 2, func(i int) error { return runExec(ctx, n, task, i) })
		},
		func(done int) error { return printChurn(n, done) })
}

// dialBothShims starts the containers "ours" and "stock". It talks to their shims as containerd does:
// on one connection that stays. The caller closes those, even after an error.
func dialBothShims(ctx context.Context, n *harness.Node) (shims map[string]*harness.Shim, stock harness.Process, _ error) {
	shims = map[string]*harness.Shim{}
	for id, runtime := range map[string]string{"ours": "", "stock": harness.StockRuntime} {
		if _, err := startIdle(ctx, n, id, runtime); err != nil {
			return shims, stock, err
		}
		shim, err := n.DialShim(id)
		if err != nil {
			return shims, stock, err
		}
		shims[id] = shim
	}
	connected, err := shims["stock"].Connect(ctx, &taskapi.ConnectRequest{ID: "stock"})
	return shims, harness.Process{Pid: int(connected.GetShimPid())}, err
}

func measureCalls(ctx context.Context, n *harness.Node, calls int) error {
	shims, stock, err := dialBothShims(ctx, n)
	for _, shim := range shims {
		defer shim.Close()
	}
	if err != nil {
		return err
	}
	printHeader(fmt.Sprintf("State calls on one connection, %d at once. The keeper answers those itself, so ours also gets a Pids for every tenth:", callers),
		append(append([]string{"Calls"}, churnColumns...), "Stock shim: anonymous memory, KiB")...)
	return inStages(calls, churnStages, func(from, to int) error {
		return each(from, to, callers, func(i int) (err error) {
			if i%10 == 0 {
				_, err = shims["ours"].Pids(ctx, &taskapi.PidsRequest{ID: "ours"})
			}
			for id, shim := range shims {
				_, stateErr := shim.State(ctx, &taskapi.StateRequest{ID: id})
				err = errors.Join(err, stateErr)
			}
			return err
		})
	}, func(done int) error {
		theirs, err := usageOf(n, stock)
		return errors.Join(err, printChurn(n, done, theirs.anonymousKiB))
	})
}
