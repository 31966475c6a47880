package installer

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// namedTasks bounds the list in a refusal.
const namedTasks = 10

// requireNoOtherContainerd fails if another containerd, such as Docker's beside k3s, has tasks that use these programs.
func (n *node) requireNoOtherContainerd() error {
	pids, err := proc.All()
	for _, pid := range pids {
		args := proc.Arguments(pid)
		at := slices.Index(args, "-address")
		if at < 1 || at == len(args)-1 || filepath.Base(args[0]) != version.KeeperBinary || sameFile(args[at+1], n.Address) {
			continue
		}
		// A containerd in a container has programs of its own at the same paths.
		if sameFile(proc.Path(pid, "root"+filepath.Dir(args[0])), n.programDir()) {
			return fmt.Errorf("the shim stays, since the containerd at %s has tasks with it too; delete them", args[at+1])
		}
	}
	return err
}

func (n *node) requireNoTasks(ctx context.Context) error {
	status, err := n.status(ctx)
	if err != nil {
		return fmt.Errorf("cannot tell whether tasks remain: %w", err)
	}
	var owners []string
	for _, keeper := range status.Keepers {
		for _, task := range keeper.Tasks {
			if task.PodName != "" {
				owners = append(owners, "pod "+task.PodNamespace+"/"+task.PodName)
			} else {
				owners = append(owners, "container "+keeper.Namespace+"/"+task.ID)
			}
		}
	}
	if len(owners) == 0 {
		return nil
	}
	return fmt.Errorf("%w, since containerd needs it for the tasks that remain: %s; delete or replace them", ErrTasksRemain, someOf(owners))
}

// requireUnused fails while the shim has tasks, or CRI needs the handler.
func (n *node) requireUnused(ctx context.Context, served role) error {
	if err := n.requireNoTasks(ctx); err != nil || served == absent {
		return err
	}
	return n.ask(ctx, func(ctx context.Context, running discovery.Containerd) error {
		pods, err := running.PodsThatNeed(ctx, discovery.HandlerName)
		if len(pods) == 0 {
			return err
		}
		return fmt.Errorf("%w, since without its handler the kubelet could get no statistics for the node while these finished pods are listed: %s; delete them", ErrTasksRemain, someOf(pods))
	})
}

func someOf(names []string) string {
	slices.Sort(names)
	if names = slices.Compact(names); len(names) > namedTasks {
		names = append(names[:namedTasks], fmt.Sprintf("and %d more", len(names)-namedTasks))
	}
	return strings.Join(names, ", ")
}
