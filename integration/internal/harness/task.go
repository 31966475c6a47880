package harness

import (
	"bytes"
	"context"
	"io"
	"sync"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
)

// An Exit is a code and a time. Exits from different sources compare with ==.
type Exit struct {
	Code uint32
	At   time.Time
}

// NewExit normalizes the time, so that == works.
func NewExit(code uint32, at time.Time) Exit { return Exit{code, at.Round(0).UTC()} }

// Wait waits for a task or an exec. A failed call is an error, not an exit.
func Wait(ctx context.Context, p containerd.Process) (Exit, error) {
	exited, err := p.Wait(ctx)
	if err != nil {
		return Exit{}, err
	}
	status := <-exited
	return NewExit(status.ExitCode(), status.ExitTime()), status.Error()
}

// Streams connects a process's stdio through FIFOs. Any of the three may be nil.
func (n *Node) Streams(stdin io.Reader, stdout, stderr io.Writer, opts ...cio.Opt) cio.Creator {
	return cio.NewCreator(append([]cio.Opt{cio.WithStreams(stdin, stdout, stderr), cio.WithFIFODir(n.FIFODir())}, opts...)...)
}

// Create creates a container and its task. A nil stdio is the null device.
func (f *Fixture) Create(c Container, stdio cio.Creator, opts ...containerd.NewTaskOpts) containerd.Task {
	f.T.Helper()
	container, err := f.NewContainer(f.Ctx, c)
	f.Must(err)
	task, err := container.NewTask(f.Ctx, orNull(stdio), opts...)
	f.Must(err)
	return task
}

// Run is Create and Start.
func (f *Fixture) Run(c Container, stdio cio.Creator, opts ...containerd.NewTaskOpts) containerd.Task {
	f.T.Helper()
	task := f.Create(c, stdio, opts...)
	f.Must(task.Start(f.Ctx))
	return task
}

// Exec starts the workload in a task.
func (f *Fixture) Exec(task containerd.Task, id, steps string, stdio cio.Creator) containerd.Process {
	f.T.Helper()
	process, err := task.Exec(f.Ctx, id, ProcessSpec(steps), orNull(stdio))
	f.Must(err)
	f.Must(process.Start(f.Ctx))
	return process
}

func orNull(stdio cio.Creator) cio.Creator {
	if stdio == nil {
		return cio.NullIO
	}
	return stdio
}

// Wait waits for a task or an exec.
func (f *Fixture) Wait(p containerd.Process) Exit {
	f.T.Helper()
	ctx, cancel := context.WithTimeout(f.Ctx, Patience())
	defer cancel()
	exit, err := Wait(ctx, p)
	f.Must(err)
	return exit
}

// Status returns the state of a task or an exec.
func (f *Fixture) Status(p containerd.Process) containerd.Status {
	f.T.Helper()
	status, err := p.Status(f.Ctx)
	f.Must(err)
	return status
}

// Delete deletes a task or an exec, and returns the exit that Delete reports.
func (f *Fixture) Delete(p containerd.Process) Exit {
	f.T.Helper()
	status, err := p.Delete(f.Ctx)
	f.Must(err)
	return NewExit(status.ExitCode(), status.ExitTime())
}

// A Buffer collects output, and may be read meanwhile.
type Buffer struct {
	mu      sync.Mutex
	content bytes.Buffer
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.content.Write(p)
}

func (b *Buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.content.String()
}

// Len is the number of bytes so far.
func (b *Buffer) Len() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.content.Len()
}
