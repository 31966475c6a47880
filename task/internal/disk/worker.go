package disk

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// The worker is this same executable, started with WorkerAction as its argument and a socket as
// workerFD. It reads one JSON value for each request, and writes one for each reply. A
// first reply, with no queue, says that it is ready.
const (
	WorkerAction = "worker"
	workerFD     = 3
	// maxLedgerOps bounds the threads that a stalled ledger takes while pods come and go.
	maxLedgerOps = 64
	// gcPercent keeps the heap near what is live, which is little. By default Go lets it grow to 4 MiB.
	gcPercent = 25
)

type sentRequest struct {
	Name string
	Op   json.RawMessage
	Task *state.Task
	Env  Env
}

type sentReply struct {
	Queue string
	Reply
}

func encodeRequest(r *Request) []byte {
	op, _ := json.Marshal(r.Op) // Neither has a value that JSON cannot hold.
	encoded, _ := json.Marshal(sentRequest{NameOf(r.Op), op, &r.Task, r.Env})
	return encoded
}

// work is what an operation is for.
type work struct {
	*state.Task
	env Env
	// detachedLedger, if set, is the way to a ledger that is no longer at LedgerDir.
	detachedLedger string
}

// RunWorker returns when the client has gone and the operations in hand are done. The caller's goroutine must be
// locked to the main thread, which thus never gets stuck. The client looks at that thread to see if the worker lives.
func RunWorker() error {
	debug.SetGCPercent(gcPercent)
	// At shutdown it has the last exits to write.
	signal.Notify(make(chan os.Signal, 1), unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGUSR1)
	_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0)
	socket, err := unixsock.Inherit(workerFD)
	if err != nil {
		return fmt.Errorf("the disk worker is started by the shim, not by hand: %w", err)
	}
	var serving sync.WaitGroup
	serving.Go(func() { serve(socket) })
	serving.Wait()
	return nil
}

func serve(socket *os.File) {
	var working sync.WaitGroup
	defer working.Wait()
	sender := wire.NewSender(socket)
	send := func(r sentReply) {
		encoded, _ := json.Marshal(r)
		sender.Write(func(b []byte) []byte { return append(b, encoded...) })
	}
	send(sentReply{})
	// On most nodes the worker is idle, and Go would keep the pages of its last burst of work.
	idle := time.AfterFunc(timeouts.WorkerIdle, debug.FreeOSMemory)
	ledgerSlots := map[string]chan struct{}{}
	for decoder := json.NewDecoder(socket); ; {
		var r sentRequest
		if decoder.Decode(&r) != nil {
			return
		}
		if ledgerSlots[r.Task.LedgerDir] == nil {
			ledgerSlots[r.Task.LedgerDir] = make(chan struct{}, maxLedgerOps)
		}
		k := kinds[slices.IndexFunc(kinds, func(k *kind) bool { return k.name == r.Name })]
		w, slots := &work{Task: r.Task, env: r.Env}, ledgerSlots[r.Task.LedgerDir]
		working.Go(func() {
			if k.area == inLedger {
				slots <- struct{}{}
				defer func() { <-slots }()
			}
			send(sentReply{queueName(k.area, r.Task), NewReply(w.perform(k, r.Op, socket))})
			idle.Reset(timeouts.WorkerIdle)
		})
	}
}

func (w *work) perform(k *kind, op json.RawMessage, client *os.File) (result any, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("the disk worker recovered from a panic in %s: %v\n%s", k.name, value, debug.Stack())
		}
	}()
	if k.area != inPrograms && k.area != readingLedger {
		defer w.lockArea(k.area)()
	}
	// A successor starts only after the server's sockets have closed. So either
	// this sees that, or the successor's operation finds the lock taken.
	if k.effect == builds && hasHungUp(client) {
		return nil, errors.New("the server is gone")
	}
	if k.area == inLedger || k.area == readingLedger {
		if err := w.findLedger(); err != nil {
			return nil, err
		}
	}
	return k.run(w, op)
}

func hasHungUp(socket *os.File) bool {
	fds := []unix.PollFd{{Fd: int32(unixsock.Descriptor(socket)), Events: unix.POLLRDHUP}}
	for {
		if _, err := unix.Poll(fds, 0); !errors.Is(err, unix.EINTR) {
			return fds[0].Revents != 0
		}
	}
}
