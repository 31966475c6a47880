package keeper

import (
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/descriptors"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

var (
	errUnsupported = errors.New("this keeper does not know the order")
	errInterrupted = errors.New("interrupted")
)

// step is an order that must happen only once, however many servers give it.
type step struct {
	done   chan struct{} // closed when result is set
	result wire.Result
	cancel chan struct{}
}

// interrupt cuts the step short. The caller holds mu.
func (s *step) interrupt() {
	select {
	case <-s.cancel:
	default:
		close(s.cancel)
	}
}

// pendingReply is where the result of an order goes.
type pendingReply struct {
	link     *link
	sequence uint32 // zero if the server wants no result
}

func (r pendingReply) send(result wire.Result) {
	if r.sequence != 0 {
		r.link.sender.Write(wire.Frame{Sequence: r.sequence, Message: new(result)}.Append)
	}
}

// replyAfter runs work as a job, and replies with its error. The caller holds mu.
func (k *keeper) replyAfter(reply pendingReply, work func() error) {
	k.startJob(func() { reply.send(resultOf(work())) })
}

// handleOrder carries out a frame from the server. What may block runs as a job, so
// that it holds up neither the mutex nor the next frame.
func (k *keeper) handleOrder(l *link, frame wire.Frame) {
	reply := pendingReply{l, frame.Sequence}
	k.mu.Lock()
	defer k.mu.Unlock()
	l.silentBeats = 0

	// An order for a process that has been released succeeds, unless it is a signal.
	var result wire.Result
	switch m := frame.Message.(type) {
	case *wire.Run:
		k.once(m.Call, m.Step, reply, func(cancel <-chan struct{}) wire.Result {
			if m.EndsWithServer {
				cancel = l.ended
			}
			return k.runPlain(m, cancel)
		})
		return
	case *wire.Launch:
		k.once(m.Run.Call, m.Run.Step, reply, func(cancel <-chan struct{}) wire.Result { return k.launch(m, cancel) })
		return
	case *wire.Signal:
		p := k.processes[m.Process]
		k.once(m.Call, m.Step, reply, func(<-chan struct{}) wire.Result { return p.signal(unix.Signal(m.Signal)) })
		return
	case *wire.Relisten:
		k.replyAfter(reply, k.relisten)
		return
	case *wire.CheckShutdown:
		k.replyAfter(reply, func() error {
			k.checkShutdown(m.InUnit)
			return nil
		})
		return
	case *wire.Release:
		if p := k.processes[m.Process]; p != nil {
			k.release(p, reply)
			return
		}
	case *wire.Flush:
		if p := k.processes[m.Process]; p != nil {
			k.replyAfter(reply, func() error {
				runAtMost(m.Limit, func() { p.stdio.Flush(m.ExpectReaders, m.Stall, m.Limit) })
				return nil
			})
			return
		}
	case *wire.CountUnread:
		if p := k.processes[m.Process]; p != nil {
			k.startJob(func() {
				var unread atomic.Int64
				runAtMost(limits.ExitFile, func() { unread.Store(p.stdio.Unread()) })
				reply.send(wire.Result{Unread: unread.Load()})
			})
			return
		}
	case *wire.AwaitOutput:
		if p := k.processes[m.Process]; p != nil {
			// This is no job, since a shutdown must not wait for a reader that may never come.
			go func() {
				p.stdio.AwaitEnd()
				reply.send(wire.Result{})
			}()
			return
		}
	case *wire.Resize:
		if p := k.processes[m.Process]; p != nil {
			k.replyAfter(reply, func() error { return p.stdio.Resize(uint16(m.Width), uint16(m.Height)) })
			return
		}
	case *wire.CloseStdin:
		if p := k.processes[m.Process]; p != nil {
			k.startJob(p.stdio.CloseStdin)
		}

	case *wire.Welcome:
		l.pid = int(m.Pid)
		// Both came with version 2.
		if k.shutdown.serverReports = len(m.Rules) > 0; len(m.Rules) > 0 {
			k.rules = m.Rules
		}
	case *wire.Pong:
		l.handlePong()
	case *wire.ShuttingDown:
		k.handleServerSIGTERM()
	case *wire.Commit:
		k.commit(m)
	case *wire.Interrupt:
		if c := k.calls[m.Call]; c != nil {
			for _, s := range c.steps {
				s.interrupt()
			}
		}
	case *wire.Sample:
		if p := k.processes[m.Process]; p != nil {
			p.samples = m.Files
		}
	case *wire.Seal:
		if p := k.processes[m.Process]; p != nil {
			if p.stdio.Seal(); m.CutAfter > 0 {
				p.stdio.LimitSpools(m.CutAfter)
			}
		}
	case *wire.Measure:
		for _, p := range k.processes {
			result.Spooled += p.stdio.Spooled()
		}
	default:
		result = resultOf(errUnsupported)
	}
	reply.send(result)
}

func (k *keeper) commit(m *wire.Commit) {
	hadTasks := k.hasTasks()
	for _, r := range m.Records {
		if len(r.Value) == 0 {
			delete(k.records, r.Key)
		} else {
			k.records[r.Key] = r.Value
		}
	}
	for _, a := range m.Answers {
		if q := (question{a.Method, string(a.Payload)}); len(a.Response) == 0 {
			delete(k.answers, q)
		} else {
			k.answers[q] = answer{a.Response, a.While}
		}
	}
	if k.hasTasks() {
		k.activeUntil = time.Time{}
	} else if hadTasks && k.connectionEnded {
		// A deleted task keeps its answers until containerd has removed its bundle, which is after Shutdown.
		k.limitActiveClients()
	}
	for _, name := range m.Settled {
		if p := k.processes[name]; p != nil {
			p.settled = true
		}
	}
	k.finishCall(m.Call, m.Response)
	k.leaveIfUnused()
}

// once does work unless this step of the call has been begun before, and
// replies with the result either way. The caller holds mu.
func (k *keeper) once(callID uint64, name string, reply pendingReply, work func(cancel <-chan struct{}) wire.Result) {
	c := k.calls[callID]
	if c != nil && c.steps[name] != nil {
		earlier := c.steps[name]
		go func() {
			<-earlier.done
			reply.send(earlier.result)
		}()
		return
	}
	s := &step{done: make(chan struct{}), cancel: make(chan struct{})}
	if c != nil {
		if c.steps == nil {
			c.steps = map[string]*step{}
		}
		c.steps[name] = s
	}
	k.startJob(func() {
		s.result = work(s.cancel)
		close(s.done)
		reply.send(s.result)
	})
}

// resultOf turns an error, or nil, into a result.
func resultOf(err error) wire.Result {
	if err == nil {
		return wire.Result{}
	}
	result := wire.Result{Fault: wire.FaultOther, Message: err.Error()}
	switch {
	case errors.Is(err, errUnsupported):
		result.Fault = wire.FaultUnsupported
	case errors.Is(err, child.ErrExited):
		result.Fault = wire.FaultGone
	case errors.Is(err, errInterrupted), errors.Is(err, child.ErrCanceled):
		result.Fault = wire.FaultInterrupted
	case errors.Is(err, descriptors.ErrExhausted), errors.Is(err, unix.EMFILE):
		result.Fault = wire.FaultExhausted
	}
	return result
}
