package waiting

import (
	"context"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A ctrRun is a run of ctr through the proxy.
type ctrRun struct {
	*harness.Cmd
	stdout, stderr harness.Buffer
}

func startCtr(f *harness.Fixture, args string) *ctrRun {
	f.T.Helper()
	run := &ctrRun{Cmd: f.Command(f.Ctx, "ctr", strings.Fields("--address "+f.ProxyAddress()+" "+args)...)}
	run.Stdout, run.Stderr = &run.stdout, &run.stderr
	f.Must(run.Start())
	f.T.Cleanup(func() { _, _ = run.Process.Kill(), run.Wait() })
	return run
}

func (r *ctrRun) requireResult(t testing.TB, code int, stdout string) {
	t.Helper()
	require.Equal(t, code, exitCode(t, r.Wait()), r.stderr.String())
	require.True(t, r.stdout.String() == stdout, "%d bytes of output, not %d", r.stdout.Len(), len(stdout))
}

func throughProxy(f *harness.Fixture, id string) containerd.Task {
	f.T.Helper()
	container, err := f.ProxyClient().LoadContainer(f.Ctx, id)
	f.Must(err)
	task, err := container.Task(f.Ctx, nil)
	f.Must(err)
	return task
}

func TestProxyCarriesCtrThroughRestarts(t *testing.T) {
	forEachStop(t, func(t *testing.T, f *harness.Fixture, stop syscall.Signal) {
		f.StartProxy()
		f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
		const steps = " count 0 10 mark ready await go count 10 49990 mark done exit "
		run := startCtr(f, "run --rm --runtime "+harness.Runtime()+" --mount type=bind,src="+f.SharedDir()+",dst=/shared,options=bind:rw "+
			harness.Image+" job /workload"+steps+"42")
		exec := startCtr(f, "tasks exec --exec-id e host /workload"+steps+"43")
		awaitStarted(f, 2)

		f.Restart(stop)
		f.Down(stop)
		f.Must(f.Trigger("go"))
		f.Eventually("both end", func() bool { return f.Marks("done") == 2 })
		f.Up()

		run.requireResult(t, 42, string(harness.Numbered(0, 50000)))
		exec.requireResult(t, 43, string(harness.Numbered(0, 50000)))
		_, err := f.Client.LoadContainer(f.Ctx, "job")
		assert.ErrorIs(t, err, errdefs.ErrNotFound, "--rm")
	})
}

// awaitStarted waits until that many workloads have marked "ready", and their
// clients have nothing in flight but Wait. The proxy repeats no other call.
func awaitStarted(f *harness.Fixture, count int) {
	f.T.Helper()
	f.Eventually("the workloads are ready", func() bool { return f.Marks("ready") == count })
	f.AwaitOnlyWaits(count)
}

func TestProxyAnswersFromTheLedger(t *testing.T) {
	f := newNode(t)
	f.StartProxy()
	task := f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil)
	handle := throughProxy(f, "job")
	exit := f.Wait(task)
	f.Delete(task)
	_, err := harness.Wait(f.Ctx, task)
	require.Equal(t, codes.NotFound, status.Code(err), "containerd itself")
	assert.Equal(t, exit, f.Wait(handle))
}

func TestProxyStaysWithItsRun(t *testing.T) {
	f := newNode(t)
	proxy := f.StartProxy()
	task := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
	pending, err := throughProxy(f, "job").Wait(f.Ctx)
	f.Must(err)
	f.AwaitOnlyWaits(1)

	// The proxy sleeps through the restart, and through what another client then does.
	f.Must(proxy.Signal(syscall.SIGSTOP))
	f.Down(syscall.SIGKILL)
	end(f, "go", task)
	f.Up()
	first := f.Wait(task)
	require.NotEqual(t, first, f.Wait(runAgain(f, task)))
	f.Must(proxy.Signal(syscall.SIGCONT))

	got := <-pending
	f.Must(got.Error())
	assert.Equal(t, first, harness.NewExit(got.ExitCode(), got.ExitTime()))
}

func TestProxyRefusesTheWaitsThatContainerdDoes(t *testing.T) {
	f := newNode(t)
	f.StartProxy()
	proxied := f.ProxyClient().TaskService()
	_, err := f.NewContainer(f.Ctx, harness.Container{ID: "idle", Steps: "pause"})
	f.Must(err)
	f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	for _, request := range []*tasks.WaitRequest{{}, {ContainerID: "none"}, {ContainerID: "idle"}, {ContainerID: "host", ExecID: "none"}} {
		_, want := f.Client.TaskService().Wait(f.Ctx, request)
		require.Error(t, want)
		_, got := proxied.Wait(f.Ctx, request)
		assert.EqualError(t, got, want.Error())
	}
	_, err = proxied.Wait(t.Context(), &tasks.WaitRequest{ContainerID: "host"})
	assert.ErrorContains(t, err, "namespace is required")
}

func TestProxyReportsALostShim(t *testing.T) {
	f := newNode(t)
	f.StartProxy()
	f.Run(harness.Container{ID: "job", Steps: "pause"}, nil)
	pending, err := throughProxy(f, "job").Wait(f.Ctx)
	f.Must(err)
	f.AwaitOnlyWaits(1)
	keeper, err := f.KeeperPid("job")
	f.Must(err)
	f.Must(f.Signal(keeper, syscall.SIGKILL))
	assert.ErrorContains(t, (<-pending).Error(), "its shim was lost")
}

func TestProxyHoldsCalls(t *testing.T) {
	forEachStop(t, func(t *testing.T, f *harness.Fixture, stop syscall.Signal) {
		// It can start without containerd.
		f.Down(stop)
		f.StartProxy()
		client := f.ProxyClient()
		held := make(chan error, 1)
		go func() { held <- client.NamespaceService().Create(f.Ctx, "held", nil) }()

		ctx, cancel := context.WithTimeout(f.Ctx, 300*time.Millisecond)
		defer cancel()
		assert.ErrorIs(t, client.NamespaceService().Create(ctx, "expired", nil), context.DeadlineExceeded)
		require.Empty(t, held)
		f.Up()
		f.Must(<-held)
		names, err := client.NamespaceService().List(f.Ctx)
		f.Must(err)
		assert.ElementsMatch(t, []string{f.Namespace, "held"}, names)
	})
}

func TestProxyHoldsAllButWaitWithinALimit(t *testing.T) {
	f := newNode(t)
	f.StartProxy("--hold", harness.Scaled(time.Second).String())
	task := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
	client := f.ProxyClient()
	f.Down(syscall.SIGTERM)
	replies := make(chan *tasks.WaitResponse, 1)
	go func() {
		reply, err := client.TaskService().Wait(f.Ctx, &tasks.WaitRequest{ContainerID: "job"})
		assert.NoError(t, err)
		replies <- reply
	}()
	for range 2 {
		_, err := client.Version(f.Ctx)
		assert.Equal(t, codes.Unavailable, status.Code(err))
		assert.ErrorContains(t, err, "did not accept a connection within")
	}
	end(f, "go", task)
	f.Up()
	assert.EqualValues(t, 42, (<-replies).GetExitStatus())
}

func TestProxyDoesNotRepeatACall(t *testing.T) {
	f := newNode(t)
	f.StartProxy()
	task := f.Run(harness.Container{ID: "job", Steps: "pause"}, nil)
	handle := throughProxy(f, "job")
	f.Must(f.WrapRuntime(`[ $verb = kill ] && { echo >>$shared/kills; until [ -e $shared/release ]; do sleep 0.02; done; }`))
	killed := make(chan error, 1)
	go func() { killed <- handle.Kill(f.Ctx, syscall.SIGCONT, containerd.WithKillAll) }()
	f.AwaitMark("kills")

	f.Down(syscall.SIGKILL)
	assert.ErrorIs(t, <-killed, errdefs.ErrUnavailable)
	f.Must(f.Trigger("release"))
	f.Up()
	// A repeat would have come before this call.
	f.Must(handle.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll))
	f.Wait(task)
	assert.Equal(t, 2, f.Marks("kills"))
}

func TestProxyCarriesStreams(t *testing.T) {
	f := newNode(t)
	f.StartProxy()
	archive, err := harness.ImageArchive()
	f.Must(err)
	f.Must(os.WriteFile(f.Dir+"/image.tar", archive, 0o644))
	want := f.Output("ctr", "images", "list")
	// The first uses the transfer service's streams, and the second the content store's, under a lease.
	for namespace, flags := range map[string]string{"transfer": "", "local": "--local"} {
		run := startCtr(f, "--namespace "+namespace+" images import "+flags+" "+f.Dir+"/image.tar")
		require.NoError(t, run.Wait(), run.stderr.String())
		assert.Equal(t, want, f.Output("ctr", "--namespace", namespace, "images", "list"))
	}

	events, failures := f.ProxyClient().Subscribe(f.Ctx, `topic=="/namespaces/update"`)
	f.Eventually("an event comes through", func() bool {
		f.Must(f.Client.NamespaceService().SetLabel(f.Ctx, f.Namespace, "touched", "yes"))
		select {
		case <-events:
			return true
		case <-time.After(10 * time.Millisecond):
			return false
		}
	})
	// Events are lost in a restart, so the subscriber must hear of it.
	f.Down(syscall.SIGKILL)
	for err == nil {
		select {
		case <-events:
		case err = <-failures:
		}
	}
	assert.ErrorIs(t, err, errdefs.ErrUnavailable)
}

func TestProxyCrashHarmsNoContainer(t *testing.T) {
	f := newNode(t)
	proxy := f.StartProxy()
	_, err := f.NewContainer(f.Ctx, harness.Container{ID: "job", Steps: "echo before await go echo after exit 42"})
	f.Must(err)
	container, err := f.ProxyClient().LoadContainer(f.Ctx, "job")
	f.Must(err)
	task, err := container.NewTask(f.Ctx, cio.LogFile(f.Dir+"/log"))
	f.Must(err)
	f.Must(task.Start(f.Ctx))
	pending, err := task.Wait(f.Ctx)
	f.Must(err)
	f.AwaitOnlyWaits(1)

	assert.EqualError(t, proxy.Stop(syscall.SIGKILL), "signal: killed")
	assert.Error(t, (<-pending).Error())
	proxy = f.StartProxy()
	task = throughProxy(f, "job")
	assert.Equal(t, containerd.Running, f.Status(task).Status)
	f.Must(f.Trigger("go"))
	assert.EqualValues(t, 42, f.Wait(task).Code)
	f.Delete(task)
	log, err := os.ReadFile(f.Dir + "/log")
	f.Must(err)
	assert.Equal(t, "before\nafter\n", string(log))

	assert.NoError(t, proxy.Stop(syscall.SIGTERM))
	assert.NoFileExists(t, f.ProxyAddress())
}
