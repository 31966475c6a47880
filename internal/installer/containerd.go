package installer

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// criNamespace is containerd's namespace for pods.
const criNamespace = "k8s.io"

// ask makes calls that containerd should answer at once. Each has a connection of its own, since restarts lie between.
func (n *node) ask(ctx context.Context, calls func(context.Context, discovery.Containerd) error) error {
	ctx, cancel := context.WithTimeout(ctx, discovery.AnswerTimeout)
	defer cancel()
	running, err := discovery.Connect(ctx, n.Address)
	if err != nil {
		return err
	}
	defer running.Close()
	return calls(ctx, running)
}

func (n *node) findContainerd(ctx context.Context) error {
	err := n.ask(ctx, func(ctx context.Context, running discovery.Containerd) (err error) {
		if running.UID != 0 || running.Pid == 0 {
			return fmt.Errorf("the containerd at %s does not run as root in this pid namespace", n.Address)
		}
		if n.root, err = running.Root(ctx); err == nil {
			n.containerd, err = running.Process(n.root)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("%w; check the preset and the address", err)
	}
	return nil
}

// served returns the handlers that CRI runs with.
func (n *node) served(ctx context.Context) (handlers discovery.Handlers, _ error) {
	err := n.ask(ctx, func(ctx context.Context, running discovery.Containerd) (err error) {
		if handlers, err = running.Handlers(ctx); status.Code(err) == codes.Unimplemented {
			return n.whyNoCRI(ctx, running)
		}
		return err
	})
	return handlers, err
}

func (n *node) whyNoCRI(ctx context.Context, running discovery.Containerd) error {
	response, _ := running.IntrospectionService().Plugins(ctx, "type==io.containerd.cri.v1", "type==io.containerd.grpc.v1,id==cri")
	for _, plugin := range response.GetPlugins() {
		if plugin.InitErr != nil {
			return fmt.Errorf("containerd's CRI has failed to start: %s", plugin.InitErr.Message)
		}
	}
	return fmt.Errorf("containerd's CRI is turned off, as Docker's package leaves it: take it out of disabled_plugins in %s, and restart containerd", n.containerd.ConfigPath)
}
