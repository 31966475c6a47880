// Package recorder writes one run to the ledger in the background, so that a
// disk that stalls or fails holds up no caller for long.
package recorder

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
)

const (
	// Patience is how long a client is kept waiting for the disk.
	Patience = time.Second

	minRetry = 100 * time.Millisecond
	maxRetry = 2 * time.Second
)

// Recorder does the writes of one run, one after another.
type Recorder struct {
	Log *log.Entry
	// Pending counts unfinished writes. Recorders may share it.
	Pending *atomic.Int64

	mu   sync.Mutex
	last chan struct{}
}

// Do queues a write. The channel gets its outcome.
func (r *Recorder) Do(name string, write func() error) <-chan error {
	return r.enqueue(name, write, false)
}

// Insist queues a write and repeats it until it succeeds. The channel gets the
// outcome of the first try.
func (r *Recorder) Insist(name string, write func() error) <-chan error {
	return r.enqueue(name, write, true)
}

func (r *Recorder) enqueue(name string, write func() error, retry bool) <-chan error {
	r.mu.Lock()
	previous, done := r.last, make(chan struct{})
	r.last = done
	r.mu.Unlock()

	first := make(chan error, 1)
	r.Pending.Add(1)
	go func() {
		defer r.Pending.Add(-1)
		defer close(done)
		if previous != nil {
			<-previous
		}
		err := failpoint.Around("ledger."+name, write)
		first <- err
		if err == nil || !retry {
			return
		}
		r.Log.WithError(err).Errorf("ledger: %s failed, and will be retried", name)
		for pause := minRetry; err != nil; pause = min(2*pause, maxRetry) {
			time.Sleep(pause)
			err = write()
		}
		r.Log.Infof("ledger: %s has now succeeded", name)
	}()
	return first
}

// Await waits for a write for as long as a client may be kept, and reports
// whether it succeeded.
func (r *Recorder) Await(outcome <-chan error) bool {
	select {
	case err := <-outcome:
		return err == nil
	case <-time.After(Patience):
		r.Log.Errorf("ledger: the disk has stalled for %v; going on, and the write continues", Patience)
		return false
	}
}
