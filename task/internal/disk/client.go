package disk

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// maxTries is the number of workers that may die with an operation in hand before it fails.
const maxTries = 5

// ErrStalled reports an operation that is not done after timeouts.DiskStall, or a task's LedgerWait. It goes on.
var ErrStalled = errors.New("the disk has stalled")

// Client has operations done by a worker, which it starts when it needs one, and
// replaces when that dies or is stopped. The zero value is ready.
type Client struct {
	mu       sync.Mutex
	queues   map[string]*queue
	worker   *worker
	checking bool
}

// queue holds the operations that are not done. Only the first is with a worker.
type queue struct {
	calls  []call
	worker *worker
	tries  int
	waited time.Duration
}

type call struct {
	Request
	report func(Reply)
}

type worker struct {
	id     proc.Identity
	socket *os.File
	sender *wire.Sender
	// starting is what is left of the time that it has to become ready.
	starting time.Duration
}

// Do queues an operation. report, which must neither block nor call the client,
// gets the reply, and before that an interim one if the operation stalls.
func (c *Client) Do(request Request, report func(Reply)) {
	if request.WritesLedger() {
		request.Task.Cgroup = runtime.Cgroup{} // The ledger does not need it, and it is half of the JSON.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queues == nil {
		c.queues = map[string]*queue{}
	}
	name := request.Queue()
	q := c.queues[name]
	if q == nil {
		q = new(queue)
		c.queues[name] = q
	}
	if q.calls = append(q.calls, call{request, report}); len(q.calls) == 1 {
		c.send(name, q)
	} else if q.waited >= timeouts.DiskStall {
		report(Reply{Stalled: true})
	}
	if !c.checking {
		c.checking = true
		time.AfterFunc(timeouts.Poll, c.check)
	}
}

// Patience says how long a caller waits for an operation.
type Patience int

// A caller that waits UntilStalled gets ErrStalled when the operation stalls.
const (
	UntilDone Patience = iota
	UntilStalled
)

// Await does an operation and waits for it. If ctx or patience runs out first, the operation goes on.
func Await[R any](ctx context.Context, c *Client, t *state.Task, env Env, op Op[R], patience Patience) (result R, _ error) {
	request, replies := Request{op, *t, env}, make(chan Reply, 2)
	c.Do(request, func(r Reply) {
		if !r.Stalled || patience == UntilStalled && len(replies) == 0 {
			replies <- r
		}
	})
	select {
	case r := <-replies:
		if r.Stalled {
			return result, fmt.Errorf("%s: %w", NameOf(op), ErrStalled)
		}
		return Outcome[R](r)
	case <-ctx.Done():
		return result, fmt.Errorf("%s has not finished: %w", NameOf(op), ctx.Err())
	}
}

// Busy reports whether any operation is not done.
func (c *Client) Busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.queues) > 0
}

// send hands a queue's first operation to the worker. Like the methods below, it needs mu held.
func (c *Client) send(name string, q *queue) {
	if c.worker == nil {
		if err := c.startWorker(); err != nil {
			c.retry(name, q, fmt.Errorf("start the disk worker: %w", err))
			return
		}
	}
	q.worker = c.worker
	encoded := encodeRequest(&q.calls[0].Request)
	c.worker.sender.Write(func(b []byte) []byte { return append(b, encoded...) })
}

// retry pauses for a random time, so that an operation which kills every worker
// does not take the same others with it each time.
func (c *Client) retry(name string, q *queue, cause error) {
	q.worker = nil
	q.tries++
	time.AfterFunc(rand.N(time.Duration(q.tries)*timeouts.Poll/2), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if q.tries < maxTries {
			c.send(name, q)
		} else {
			c.complete(name, q, NewReply(nil, cause))
		}
	})
}

func (c *Client) complete(name string, q *queue, reply Reply) {
	q.calls[0].report(reply)
	q.calls[0] = call{}
	if *q = (queue{calls: q.calls[1:]}); len(q.calls) > 0 {
		c.send(name, q)
	} else {
		delete(c.queues, name)
	}
}

func (c *Client) startWorker() error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "worker"), os.NewFile(uintptr(pair[1]), "client")
	defer theirs.Close()
	// It gets no stdout or stderr: containerd waits until the delete command's are closed.
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{os.Args[0], WorkerAction},
		// A worker that is stopped when its client dies would stay for good, perhaps with locks. Woken, it finishes and leaves.
		ExtraFiles: []*os.File{theirs}, SysProcAttr: &unix.SysProcAttr{Setsid: true, Pdeathsig: unix.SIGCONT},
	}
	if err := cmd.Start(); err != nil {
		_ = ours.Close()
		return err
	}
	w := &worker{socket: ours, sender: wire.NewSender(ours), starting: timeouts.WorkerStart}
	w.id, _ = proc.Identify(cmd.Process.Pid)
	c.worker = w
	go func() {
		c.receive(w)
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}()
	return nil
}

// receive reads a worker's replies until its socket closes.
func (c *Client) receive(w *worker) {
	defer w.socket.Close()
	for decoder, alive := json.NewDecoder(w.socket), true; alive; {
		var r sentReply
		alive = decoder.Decode(&r) == nil
		c.mu.Lock()
		if w.starting = 0; !alive {
			c.worker = nil
			for name, q := range c.queues {
				if q.worker == w {
					c.retry(name, q, fmt.Errorf("the disk worker died %d times during %s", maxTries, NameOf(q.calls[0].Op)))
				}
			}
		} else if q := c.queues[r.Queue]; q != nil {
			c.complete(r.Queue, q, r.Reply)
		}
		c.mu.Unlock()
	}
}

// check runs at intervals while operations are not done. Counting its runs, and
// not the time, keeps a pause of the whole machine from looking like a stall.
func (c *Client) check() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.checking = len(c.queues) > 0; !c.checking {
		return
	}
	time.AfterFunc(timeouts.Poll, c.check)
	if w := c.worker; w != nil {
		// The socket of a killed worker stays open for as long as one of its threads is stuck.
		// Its main thread never is: RunWorker keeps that one idle.
		if w.id.Halted() {
			_ = w.socket.Close()
		}
		if w.starting > 0 {
			w.starting -= timeouts.Poll
			return
		}
	}
	for _, q := range c.queues {
		if q.waited >= timeouts.DiskStall {
			continue
		}
		if q.waited += timeouts.Poll; q.waited >= timeouts.DiskStall {
			for _, call := range q.calls {
				call.report(Reply{Stalled: true})
			}
		}
	}
}
