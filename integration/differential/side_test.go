package differential

import (
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A side is a sequence's container under one of the two shims.
type side struct {
	*node
	id, runtime string
	kind        kind
	instances   map[string]*instance
	events      *harness.Follower
	// eventsSeen counts the events that earlier steps have compared.
	eventsSeen int
}

// An instance is what the client holds of one process.
type instance struct {
	*streams
	pid uint32
	// exitedAt is the first time of exit that was reported. All later ones must equal it.
	exitedAt time.Time
	// waited gets the reply to a Wait that is in flight.
	waited     chan waitResult
	cancelWait context.CancelFunc
}

type waitResult struct {
	response *tasks.WaitResponse
	err      error
}

func (i *instance) close() {
	if i.cancelWait != nil {
		i.cancelWait()
	}
	i.streams.close()
}

// What the programs write first on stdout and on stderr, and last if they are jobs.
const (
	greeting = "hello"
	warning  = "beware"
	farewell = "goodbye"
)

var hookNames = []string{"createRuntime", "poststart", "poststop"}

func (s *side) sandboxID() string { return s.id + "-sandbox" }

// mark names the file in which a process or a hook says that it has run.
func (s *side) mark(name string) string { return s.id + "." + name }

// arguments returns the command line of a process. Each way to end it has its own exit code.
func (s *side) arguments(name string, l launch) []string {
	if l.program == missing {
		return []string{"/absent"}
	}
	steps := "trap TERM 15 trap HUP 1 trap USR1 10 "
	if name == initName && s.kind.child {
		steps += "background pause "
	}
	first, last := "warn "+warning+" echo "+greeting, "count 0 5000 echo "+farewell
	switch l.stdio {
	case logFile:
		first = "echo " + greeting // In one file, two streams have no order.
	case null:
		first, last = "", "" // The runc shim gives an exec a /dev/null that cannot be written to.
	}
	steps += fmt.Sprintf("%s mark %s ", first, s.mark(name))
	steps += map[program]string{daemon: "pause", filter: "cat exit 4", job: last + " exit 3"}[l.program]
	return harness.ProcessSpec(steps).Args
}

// setUp makes the container, and starts its pod if it has one.
func (s *side) setUp(ctx context.Context) error {
	opts := []oci.SpecOpts{oci.WithProcessArgs(s.arguments(initName, s.kind.init)...), s.withHooks}
	if s.kind.init.stdio == terminal {
		opts = append(opts, oci.WithTTY)
	}
	switch s.kind.pids {
	case hostPids:
		opts = append(opts, oci.WithHostNamespace(specs.PIDNamespace))
	case podPids:
		pod := oci.WithAnnotations(map[string]string{"io.kubernetes.cri.sandbox-id": s.sandboxID()})
		pid, err := s.startSandbox(ctx, pod)
		if err != nil {
			return fmt.Errorf("start the pod: %w", err)
		}
		opts = append(opts, pod, oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.PIDNamespace, Path: fmt.Sprintf("/proc/%d/ns/pid", pid)}))
	}
	return s.addContainer(ctx, s.id, s.runtime, s.kind.wrapped, opts...)
}

func (s *side) startSandbox(ctx context.Context, pod oci.SpecOpts) (pid uint32, err error) {
	id := s.sandboxID()
	if err := s.addContainer(ctx, id, s.runtime, false, pod, oci.WithProcessArgs(harness.ProcessSpec("pause").Args...)); err != nil {
		return 0, err
	}
	if _, err := s.tasks.Create(ctx, &tasks.CreateTaskRequest{ContainerID: id, Rootfs: s.rootfs()}); err != nil {
		return 0, err
	}
	started, err := s.tasks.Start(ctx, &tasks.StartRequest{ContainerID: id})
	return started.GetPid(), err
}

func (s *side) withHooks(_ context.Context, _ oci.Client, _ *containers.Container, spec *oci.Spec) error {
	if s.kind.hooks == noHooks {
		return nil
	}
	hook := func(name string, failsIn hooks) []specs.Hook {
		steps := "workload mark " + s.mark(name)
		if s.kind.hooks == failsIn {
			steps += " exit 1"
		}
		return []specs.Hook{{Path: harness.Workload(), Args: strings.Fields(steps), Env: []string{"WORKLOAD_SHARED=" + s.SharedDir()}}}
	}
	spec.Hooks = &specs.Hooks{
		CreateRuntime: hook("createRuntime", badCreate), Poststart: hook("poststart", badPoststart), Poststop: hook("poststop", badPoststop),
	}
	return nil
}

// tearDown removes what setUp made. The task is gone, unless the sequence has failed.
func (s *side) tearDown(ctx context.Context) error {
	for _, i := range s.instances {
		i.close()
	}
	for _, name := range append(hookNames, processNames...) {
		_ = os.Remove(s.shared(s.mark(name)))
	}
	if s.kind.pids == podPids {
		if err := s.removeSandbox(ctx); err != nil {
			return fmt.Errorf("remove the pod: %w", err)
		}
	}
	return s.Client.ContainerService().Delete(ctx, s.id)
}

// removeSandbox fails if the sandbox has not outlived all that was done to its neighbour.
func (s *side) removeSandbox(ctx context.Context) error {
	id := s.sandboxID()
	if _, err := s.tasks.Kill(ctx, &tasks.KillRequest{ContainerID: id, Signal: uint32(syscall.SIGKILL)}); err != nil {
		return err
	}
	if _, err := s.tasks.Wait(ctx, &tasks.WaitRequest{ContainerID: id}); err != nil {
		return err
	}
	if _, err := s.tasks.Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id}); err != nil {
		return err
	}
	return s.Client.ContainerService().Delete(ctx, id)
}
