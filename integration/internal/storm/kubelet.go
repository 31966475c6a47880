package storm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

const (
	killedCode  = 137
	oomReason   = "OOMKilled"
	criDir      = "io.containerd.grpc.v1.cri"
	memoryLimit = 32 << 20
	// relist is how often the kubelet asks about a container. A real one asks once a second.
	relist = 100 * time.Millisecond
)

// A kubelet makes the calls of a kubelet and a Job controller, at a fraction of their cost.
// It acts only on what CRI says, and leaves the judging to a verdict.
type kubelet struct {
	node   *kubenode.CRI
	daemon *daemon
	begun  chan struct{}
	pods   []*pod
}

// A history is what the kubelet did about a pod or a container.
type history struct {
	events []event
	// refusals are the calls that failed although containerd was not stopped.
	refusals []error
}

type event struct {
	at   time.Time
	text string
}

func (h *history) note(format string, args ...any) {
	h.events = append(h.events, event{time.Now(), fmt.Sprintf(format, args...)})
}

// noted returns the call with its beginning and its result in the history.
func (h *history) noted(name string, call func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		h.note("%s begins", name)
		err := call(ctx)
		h.note("%s returns %v", name, err)
		return err
	}
}

// succeeded notes a failure that no stop explains.
func (h *history) succeeded(err error) bool {
	if err != nil && !errors.Is(err, errCut) && !errors.Is(err, context.Canceled) {
		h.refusals = append(h.refusals, err)
	}
	return err == nil
}

type pod struct {
	history
	name     string
	attempts uint32
	// ids has each sandbox that the kubelet took for ready. It stops none, so there should be only one.
	ids []string
	// cut counts the calls of RunPodSandbox that a stop has cut off.
	cut int
	// lost counts the sandboxes that were no longer ready.
	lost int
	// mu is held by whoever looks at the sandboxes, or makes one.
	mu sync.Mutex
}

// An attempt is one container of a job.
type attempt struct {
	history
	job      *job
	name, id string
	log      string
	// createCut and startCut say which call a stop has cut off.
	createCut, startCut bool
	// status is what the kubelet acted on, and statusFile what CRI had saved then.
	status     *cri.ContainerStatus
	statusFile string
	seen       time.Time
	// lateReason says that the reason became OOMKilled only after the kubelet's first look at the exit.
	lateReason bool
	// read has the time at which containerd first took bytes from each stream.
	read map[string]time.Time
}

// maxRefusals ends a storm in which CRI will not run a pod or a job at all.
const maxRefusals = 5

func (k *kubelet) runPods(ctx context.Context, jobs []*job, size, atOnce int) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for jobs := range slices.Chunk(jobs, size) {
		p := &pod{name: fmt.Sprint("pod", len(k.pods))}
		k.pods = append(k.pods, p)
		group.Go(func() error { return k.runPod(ctx, p, jobs) })
	}
	return group.Wait()
}

func (k *kubelet) runPod(ctx context.Context, p *pod, jobs []*job) error {
	var group errgroup.Group
	group.SetLimit(atOnceInPod)
	for _, j := range jobs {
		group.Go(func() error { return k.runJob(ctx, p, j) })
	}
	failure := group.Wait()
	sandboxes, err := k.sandboxes(ctx, p)
	if err == nil && readyOne(sandboxes) == "" {
		p.lost = len(p.ids)
	}
	for _, s := range sandboxes {
		p.succeeded(k.daemon.persist(ctx, p.noted("RemovePodSandbox "+s.Id, func(ctx context.Context) error {
			_, err := k.node.Runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: s.Id})
			return err
		})))
	}
	return errors.Join(failure, err)
}

// readySandbox makes a sandbox unless the pod has a ready one. As at a kubelet's
// next sync, that may be one whose call has failed.
func (k *kubelet) readySandbox(ctx context.Context, p *pod) (string, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.refusals) < maxRefusals {
		sandboxes, err := k.sandboxes(ctx, p)
		if err != nil {
			return "", err
		}
		if id := readyOne(sandboxes); id != "" {
			if !slices.Contains(p.ids, id) {
				p.note("CRI says that %s is ready", id)
				p.ids = append(p.ids, id)
			}
			return id, nil
		}
		p.lost = len(p.ids)
		p.attempts++
		err = k.daemon.call(ctx, p.noted("RunPodSandbox", func(ctx context.Context) error {
			config := k.podConfig(p)
			config.Metadata.Attempt = p.attempts
			_, err := k.node.Runtime.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: config})
			return err
		}))
		if !p.succeeded(err) && errors.Is(err, errCut) {
			p.cut++
		}
	}
	return "", errors.Join(p.refusals...)
}

func (k *kubelet) podConfig(p *pod) *cri.PodSandboxConfig {
	config := k.node.PodConfig(p.name)
	config.Labels = map[string]string{"pod": p.name}
	return config
}

func (k *kubelet) sandboxes(ctx context.Context, p *pod) (list []*cri.PodSandbox, err error) {
	err = k.daemon.persist(ctx, func(ctx context.Context) error {
		reply, err := k.node.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{LabelSelector: k.podConfig(p).Labels}})
		list = reply.GetItems()
		return err
	})
	return list, err
}

func readyOne(sandboxes []*cri.PodSandbox) string {
	for _, s := range sandboxes {
		if s.State == cri.PodSandboxState_SANDBOX_READY {
			return s.Id
		}
	}
	return ""
}

// runJob makes attempts until CRI reports the job's own exit. The kubelet replaces a container
// that is CREATED or UNKNOWN whatever its restart policy, and a Job replaces one that has failed.
func (k *kubelet) runJob(ctx context.Context, p *pod, j *job) error {
	select {
	case k.begun <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	for refusals := 0; refusals < maxRefusals; {
		a := &attempt{job: j, name: fmt.Sprint(j.name, ".", len(j.attempts))}
		j.attempts = append(j.attempts, a)
		if err := k.try(ctx, p, a); err != nil {
			return fmt.Errorf("%s: %w", a.name, err)
		}
		if a.status.GetState() == cri.ContainerState_CONTAINER_EXITED && a.status.ExitCode == j.code {
			return nil
		}
		if refusals += len(a.refusals); len(j.attempts) > 100 {
			break
		}
	}
	return fmt.Errorf("CRI will not run %s", j.name)
}

func (k *kubelet) try(ctx context.Context, p *pod, a *attempt) error {
	if err := k.create(ctx, p, a); err != nil || a.id == "" {
		return err
	}
	var fifos fifos
	defer func() { a.read = fifos.close() }()
	if !a.createCut {
		err := k.daemon.call(ctx, a.noted("StartContainer", func(ctx context.Context) error {
			err := fifos.watch(k.node.HostPath(filepath.Join(harness.StateDir, criDir, "containers", a.id)))
			if err == nil {
				_, err = k.node.Runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: a.id})
			}
			return err
		}))
		if a.startCut = errors.Is(err, errCut); a.succeeded(err) {
			time.Sleep(a.job.lasts + relist/2)
		}
	}
	if err := k.awaitEnd(ctx, a); err != nil {
		return err
	}
	// This also stops a container that is UNKNOWN.
	a.succeeded(k.daemon.persist(ctx, a.noted("RemoveContainer", func(ctx context.Context) error {
		_, err := k.node.Runtime.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: a.id})
		return err
	})))
	return nil
}

// create leaves the ID empty if CRI has no container for the attempt.
func (k *kubelet) create(ctx context.Context, p *pod, a *attempt) error {
	sandbox, err := k.readySandbox(ctx, p)
	if err != nil {
		return err
	}
	end := fmt.Sprint("exit ", a.job.code)
	if a.job.oom {
		end = fmt.Sprint("alloc ", 4*memoryLimit>>20)
	}
	config := k.node.ContainerConfig(a.name, fmt.Sprintf("stamp %s warn %[1]s sleep %v echo %[1]s stamp %[1]s %[3]s", a.name, a.job.lasts, end))
	config.Labels = map[string]string{"attempt": a.name}
	config.Linux.Resources = &cri.LinuxContainerResources{MemoryLimitInBytes: memoryLimit, MemorySwapLimitInBytes: memoryLimit}
	a.log = filepath.Join(k.podConfig(p).LogDirectory, config.LogPath)
	err = k.daemon.call(ctx, a.noted("CreateContainer", func(ctx context.Context) error {
		reply, err := k.node.Runtime.CreateContainer(ctx, &cri.CreateContainerRequest{PodSandboxId: sandbox, SandboxConfig: k.podConfig(p), Config: config})
		a.id = reply.GetContainerId()
		return err
	}))
	if a.createCut = errors.Is(err, errCut); a.succeeded(err) {
		return nil
	}
	return k.daemon.persist(ctx, func(ctx context.Context) error {
		reply, err := k.node.Runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{LabelSelector: config.Labels}})
		for _, c := range reply.GetContainers() {
			a.id = c.Id
		}
		return err
	})
}

// awaitEnd asks until the container is not RUNNING. CRI takes an OOM event apart from
// the exit, under any shim, so the reason gets some more time.
func (k *kubelet) awaitEnd(ctx context.Context, a *attempt) error {
	for polls, reasonPolls := 0, 0; ; polls++ {
		var status *cri.ContainerStatus
		if err := k.daemon.persist(ctx, func(ctx context.Context) error {
			reply, err := k.node.Runtime.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: a.id})
			status = reply.GetStatus()
			return err
		}); err != nil {
			return err
		}
		if a.status == nil || describe(status) != describe(a.status) {
			a.note("CRI says %s", describe(status))
		}
		a.status, a.seen = status, time.Now()
		a.lateReason = reasonPolls > 0 && status.Reason == oomReason
		lacksReason := a.job.oom && status.ExitCode == killedCode && status.Reason != oomReason
		if lacksReason {
			reasonPolls++
		}
		patience := int(harness.Patience() / relist)
		if status.State != cri.ContainerState_CONTAINER_RUNNING && !lacksReason || polls > patience || reasonPolls > patience/4 {
			saved, err := os.ReadFile(filepath.Join(k.node.Root(), criDir, "containers", a.id, "status"))
			a.statusFile = fmt.Sprint(string(saved), " ", err)
			return nil
		}
		time.Sleep(relist)
	}
}

func describe(s *cri.ContainerStatus) string {
	return fmt.Sprintf("%v %d %q %q, from %s to %s", s.State, s.ExitCode, s.Reason, s.Message, clock(time.Unix(0, s.StartedAt)), clock(time.Unix(0, s.FinishedAt)))
}
