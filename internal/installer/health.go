package installer

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"regexp"
	"slices"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

var faultLine = regexp.MustCompile(`(?m)^FAULT +(\S+)`)

// doctorBefore passes over the faults that a coming change may settle. Until containerd
// has the handler, doctor knows neither the shim's path nor the OCI runtime in its options.
func (n *node) doctorBefore(ctx context.Context, coming configChange, flags ...string) error {
	excused := map[string]bool{"config": true, "shim": true, "runtime": coming.handlers.Runtimes[discovery.HandlerName].BinaryName() != ""}
	findings, err := n.sandboxctl(ctx, append([]string{"doctor", "--no-records"}, flags...)...)
	faults := faultLine.FindAllStringSubmatch(findings, -1)
	if len(faults) == 0 || slices.ContainsFunc(faults, func(line []string) bool { return !excused[line[1]] }) {
		return err
	}
	return nil
}

// unhealthy says what a fault means for the node. It returns nil for nil.
func (n *node) unhealthy(ctx context.Context, fault error) error {
	switch {
	case fault == nil:
		return nil
	case n.requireNoTasks(ctx) != nil:
		return fmt.Errorf("the node cannot run the shim, but keeps its label for the pods that it has: %w", fault)
	}
	return fmt.Errorf("%w: %w", ErrUnhealthy, fault)
}

// prove has CRI start and stop a pod of the handler, as the kubelet will, and looks for its exit in the ledger.
// The pod has only its pause container, whose image the node must have anyway.
func (n *node) prove(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, n.RestartTimeout)
	defer cancel()
	running, err := discovery.Connect(ctx, n.Address)
	if err != nil {
		return err
	}
	defer running.Close()

	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Namespace: "kube-system", Name: "sandbox-installer-trial", Uid: rand.Text()},
		Linux: &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{
			// The pods' network may not be ready on a new node.
			NamespaceOptions: &cri.NamespaceOption{Network: cri.NamespaceMode_NODE},
		}},
	}
	if discovery.SystemdRuns() {
		config.Linux.CgroupParent = "system.slice" // runc's systemd driver takes no plain path.
	}
	pod, err := running.CRI().RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: discovery.HandlerName})
	if err != nil {
		return fmt.Errorf("a trial pod of the handler did not start: %w", err)
	}
	// The kubelet stops pods that it does not know, and so may be at this one too.
	err = poll(ctx, func() (bool, error) {
		_, err := running.CRI().RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.PodSandboxId})
		return err == nil, err
	})
	if err == nil {
		err = poll(ctx, func() (bool, error) {
			ended, err := n.sandboxctl(ctx, "--root", n.root, "--namespace", criNamespace, "exits", "--all", "--quiet", pod.PodSandboxId)
			if err == nil && ended == "" {
				err = errors.New("the ledger does not have its exit")
			}
			return err == nil, err
		})
	}
	if err != nil {
		return fmt.Errorf("a trial pod of the handler did not end as it should: %w", err)
	}
	log.Print("a trial pod has run with the handler, and the ledger has its exit")
	return nil
}
