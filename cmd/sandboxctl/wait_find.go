package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/reattach"
)

// A finder finds the runs that the arguments of wait name, in the namespaces that exits would search.
type finder struct {
	cmd    *cli.Command
	client *containerd.Client
	waiter *reattach.Client
}

// find returns a function that waits for the run.
func (f finder) find(ctx context.Context, argument string) (func() outcome, error) {
	reference, implied := cutScheme(argument)
	if reference == "" {
		return nil, errors.New("the ID is empty")
	}
	for _, in := range lookups(namespacesToSearch(f.cmd, implied), reference) {
		ctx := namespaces.WithNamespace(ctx, in.namespace)
		id, err := resolveContainer(ctx, f.client, reference, in.asPrefix)
		if err != nil {
			return nil, err
		} else if id != "" {
			return f.attach(ctx, in.namespace, id)
		}
		if f.cmd.Bool("rm") && in.namespace != dockerNamespace {
			continue // The ledger could add only a former name, which is no ground for a removal.
		}
		// containerd does not know Docker's names, nor its stopped containers. The ledger does.
		last := f.lastRun(ctx, in, reference)
		if last == nil {
			continue
		}
		if id, err = resolveContainer(ctx, f.client, last.ID, false); err != nil {
			return nil, err
		} else if id == last.ID {
			return f.attach(ctx, in.namespace, id)
		}
		if in.namespace == dockerNamespace && !f.cmd.Bool("rm") && dockerdHas(ctx, reference, last.ID) {
			return f.resultInLedger(ctx, last.ID), nil
		}
	}
	return nil, fmt.Errorf("no such container: %q; 'sandboxctl exits' lists the runs of removed ones", argument)
}

func (f finder) attach(ctx context.Context, itsNamespace, id string) (func() outcome, error) {
	wait := (*reattach.Run).Wait
	if f.cmd.Bool("rm") {
		if wait = (*reattach.Run).WaitAndRemove; itsNamespace != namespace(f.cmd) {
			return nil, fmt.Errorf("container %s is in namespace %s, where Docker or the kubelet removes it; leave out --rm", id, itsNamespace)
		}
	}
	run, err := f.waiter.Find(ctx, id)
	if errdefs.IsNotFound(err) && itsNamespace == dockerNamespace {
		return f.resultInLedger(ctx, id), nil // It has ended just now.
	}
	return func() (o outcome) {
		o.exit, o.err = wait(run, ctx)
		return o
	}, err
}

// resultInLedger serves for a container of Docker's that has stopped, since dockerd then removes it from containerd.
func (f finder) resultInLedger(ctx context.Context, id string) func() outcome {
	switch last := f.lastRun(ctx, lookup{namespace: dockerNamespace}, id); {
	case last == nil || !last.Ended():
		return known(outcome{err: fmt.Errorf("container %s: the ledger does not have its exit", id)})
	case !last.Authoritative() || last.StartedAt.IsZero():
		return known(outcome{err: fmt.Errorf("container %s: %s", id, exitline.Why(*last))})
	default:
		return known(outcome{exit: reattach.Exit{Code: *last.ExitCode, At: last.ExitedAt, Record: last}})
	}
}

// lastRun returns nil if the ledger has none or cannot be read, as by a user who has only containerd's socket.
func (f finder) lastRun(ctx context.Context, in lookup, reference string) *ledgerfile.Record {
	root := f.cmd.String("root")
	if root == "" {
		root, _ = daemon.Root(ctx, f.client)
	}
	if dir, err := ledgerfile.Under(root); root != "" && err == nil {
		if _, runs, err := findRuns(dir, in, reference); err == nil && len(runs) > 0 {
			return runs[len(runs)-1]
		}
	}
	return nil
}

// dockerdHas reports whether a reference still means this container. Its name may be another's now, which has yet to run.
func dockerdHas(ctx context.Context, reference, id string) bool {
	return slices.ContainsFunc(discovery.Dockerds(), func(dockerd discovery.Dockerd) bool {
		var container struct{ ID string }
		return askDockerd(ctx, dockerd.Socket(), "/containers/"+reference+"/json", &container) == nil && container.ID == id
	})
}

// resolveContainer returns the ID that reference stands for in containerd, or "". It waits for containerd if it must.
func resolveContainer(ctx context.Context, client *containerd.Client, reference string, asPrefix bool) (string, error) {
	for {
		_, err := client.ContainerService().Get(ctx, reference)
		if err == nil {
			return reference, nil
		}
		if errdefs.IsNotFound(err) {
			var all []containers.Container
			if all, err = client.ContainerService().List(ctx); err == nil {
				return pickContainer(all, reference, asPrefix)
			}
		}
		if err := daemon.Permanent(client, err); err != nil {
			return "", fmt.Errorf("find container %s: %w", reference, err)
		}
		select {
		case <-ctx.Done():
			return "", fmt.Errorf("find container %s: %w", reference, ctx.Err())
		case <-time.After(100 * time.Millisecond):
			daemon.Redial(client)
		}
	}
}

func pickContainer(all []containers.Container, reference string, asPrefix bool) (string, error) {
	var named, abbreviated []string
	for _, c := range all {
		if name := c.Labels[nameLabel]; name == reference && name != "" {
			named = append(named, c.ID)
		} else if asPrefix && abbreviates(reference, c.ID, name) {
			abbreviated = append(abbreviated, c.ID)
		}
	}
	for _, ids := range [][]string{named, abbreviated} {
		if len(ids) > 0 {
			return onlyID(reference, ids)
		}
	}
	return "", nil
}
