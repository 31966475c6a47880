package discovery

import (
	"context"
	"encoding/json"
	"fmt"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// CRI returns a client of the daemon's CRI.
func (c Containerd) CRI() cri.RuntimeServiceClient {
	return cri.NewRuntimeServiceClient(c.Conn().(grpc.ClientConnInterface))
}

// Handlers returns those that CRI runs with, which the files need not have any more.
func (c Containerd) Handlers(ctx context.Context) (Handlers, error) {
	status, err := c.CRI().Status(ctx, &cri.StatusRequest{Verbose: true})
	if err != nil {
		return Handlers{}, fmt.Errorf("ask containerd's CRI for its status: %w", err)
	}
	var config struct{ Containerd Handlers }
	if err := json.Unmarshal([]byte(status.Info["config"]), &config); err != nil {
		return Handlers{}, fmt.Errorf("read the status of containerd's CRI: %w", err)
	}
	return config.Containerd, nil
}

// PodsThatNeed returns NAMESPACE/NAME for each pod that cannot do without the handler. Before containerd 2.4
// that includes finished ones, since a call for the statistics of all containers fails if one has lost its handler.
func (c Containerd) PodsThatNeed(ctx context.Context, handler string) (pods []string, _ error) {
	release, err := c.Version(ctx)
	if err != nil {
		return nil, fmt.Errorf("ask containerd for its version: %w", err)
	}
	list, err := c.CRI().ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return nil, fmt.Errorf("ask containerd's CRI for its pods: %w", err)
	}
	for _, pod := range list.Items {
		if pod.RuntimeHandler == handler && (pod.State == cri.PodSandboxState_SANDBOX_READY || OlderThan(release.Version, 2, 4)) {
			pods = append(pods, pod.Metadata.GetNamespace()+"/"+pod.Metadata.GetName())
		}
	}
	return pods, nil
}
