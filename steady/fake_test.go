package steady_test

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/steady"
)

const (
	id       = "job"
	patience = time.Minute
)

type process struct {
	pid                uint32
	stdout             string
	containerCreatedAt time.Time
	// stopped is closed once exit is set.
	stopped chan struct{}
	exit    *tasks.WaitResponse
}

func (p *process) stop(code uint32) {
	p.exit = &tasks.WaitResponse{ExitStatus: code, ExitedAt: timestamppb.Now()}
	close(p.stopped)
}

// A daemon is a containerd with one task, and a client of it.
type daemon struct {
	t      *testing.T
	socket string
	server *grpc.Server
	conn   *grpc.ClientConn
	client tasks.TasksClient
	// beforeWait runs when a Wait arrives. It takes effect at the next start.
	beforeWait func()

	gets, waits, containerGetsSinceStart atomic.Int32
	// slowShim makes Get answer as containerd 1.7 and 2.0 do when the shim takes too long.
	slowShim atomic.Bool

	mu       sync.Mutex
	process  *process
	getError error
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newDaemon(t *testing.T, options ...steady.Option) *daemon {
	// A test's own directory can be too long for a socket.
	dir, err := os.MkdirTemp("", "steady")
	must(t, err)
	d := &daemon{t: t, socket: filepath.Join(dir, "s"), process: &process{pid: 100, stopped: make(chan struct{})}}
	d.start()
	t.Cleanup(func() {
		d.server.Stop()
		must(t, os.RemoveAll(dir))
	})
	d.dial(steady.DialOptions(options...)...)
	return d
}

func (d *daemon) dial(options ...grpc.DialOption) {
	conn, err := grpc.Dial("unix://"+d.socket, options...)
	must(d.t, err)
	d.t.Cleanup(func() { _ = conn.Close() })
	d.conn, d.client = conn, tasks.NewTasksClient(conn)
}

func (d *daemon) start() {
	listener, err := net.Listen("unix", d.socket)
	must(d.t, err)
	d.containerGetsSinceStart.Store(0)
	server := grpc.NewServer()
	tasks.RegisterTasksServer(server, taskService{daemon: d, beforeWait: d.beforeWait})
	containers.RegisterContainersServer(server, containerService{daemon: d})
	go func() { _ = server.Serve(listener) }()
	d.server = server
}

func (d *daemon) stop() {
	d.server.Stop()
	d.eventually("the disconnection", func() bool { return d.conn.GetState() != connectivity.Ready })
}

func (d *daemon) current() *process {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.process
}

// replace gives the ID to a process that is like the last one but for a change.
func (d *daemon) replace(change func(*process)) *process {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.process = &process{pid: d.process.pid, stopped: make(chan struct{})}
	change(d.process)
	return d.process
}

func (d *daemon) failGets(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.getError = err
}

func (d *daemon) eventually(what string, condition func() bool) {
	d.t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			d.t.Fatal("gave up waiting for", what)
		}
	}
}

type result struct {
	reply *tasks.WaitResponse
	err   error
}

type pending struct {
	t    *testing.T
	done chan result
}

func (d *daemon) wait(ctx context.Context) pending {
	p := pending{d.t, make(chan result, 1)}
	go func() {
		reply, err := d.client.Wait(ctx, &tasks.WaitRequest{ContainerID: id})
		p.done <- result{reply, err}
	}()
	return p
}

// pendingWait loads the task as containerd's client does, and returns a Wait that has arrived.
func (d *daemon) pendingWait() pending {
	_, err := d.client.Get(context.Background(), &tasks.GetRequest{ContainerID: id})
	must(d.t, err)
	p := d.wait(context.Background())
	d.eventually("the Wait", func() bool { return d.waits.Load() == 1 && d.containerGetsSinceStart.Load() == 1 })
	return p
}

func (p pending) result() result {
	p.t.Helper()
	select {
	case r := <-p.done:
		return r
	case <-time.After(patience):
		p.t.Fatal("the Wait does not return")
		return result{}
	}
}

func (p pending) requireExit(code uint32) {
	p.t.Helper()
	if r := p.result(); r.err != nil || r.reply.ExitStatus != code || r.reply.ExitedAt.GetSeconds() == 0 {
		p.t.Fatalf("want the exit %d, got %v and the error %v", code, r.reply, r.err)
	}
}

func (p pending) requireError(code codes.Code, text string) {
	p.t.Helper()
	if r := p.result(); status.Code(r.err) != code || !strings.Contains(r.err.Error(), text) {
		p.t.Fatalf("want the error %v with %q, got %v and the error %v", code, text, r.reply, r.err)
	}
}

type taskService struct {
	tasks.UnimplementedTasksServer
	*daemon
	beforeWait func()
}

func (s taskService) Create(context.Context, *tasks.CreateTaskRequest) (*tasks.CreateTaskResponse, error) {
	return &tasks.CreateTaskResponse{Pid: s.current().pid}, nil
}

func (s taskService) Start(context.Context, *tasks.StartRequest) (*tasks.StartResponse, error) {
	return &tasks.StartResponse{Pid: s.current().pid}, nil
}

func (s taskService) Get(context.Context, *tasks.GetRequest) (*tasks.GetResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gets.Add(1)
	if s.slowShim.Load() {
		return &tasks.GetResponse{Process: &task.Process{Status: task.Status_UNKNOWN}}, nil
	}
	p := s.process
	state := &task.Process{Pid: p.pid, Stdout: p.stdout, Status: task.Status_RUNNING}
	select {
	case <-p.stopped:
		state.Status, state.ExitStatus, state.ExitedAt = task.Status_STOPPED, p.exit.ExitStatus, p.exit.ExitedAt
	default:
	}
	return &tasks.GetResponse{Process: state}, s.getError
}

func (s taskService) Wait(ctx context.Context, _ *tasks.WaitRequest) (*tasks.WaitResponse, error) {
	if s.beforeWait != nil {
		s.beforeWait()
	}
	p := s.current()
	s.waits.Add(1)
	select {
	case <-p.stopped:
		return p.exit, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

type containerService struct {
	containers.UnimplementedContainersServer
	*daemon
}

func (s containerService) Get(context.Context, *containers.GetContainerRequest) (*containers.GetContainerResponse, error) {
	defer s.containerGetsSinceStart.Add(1)
	return &containers.GetContainerResponse{Container: &containers.Container{CreatedAt: timestamppb.New(s.current().containerCreatedAt)}}, nil
}
