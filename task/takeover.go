package task

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// apiIsClosed reports whether nobody listens at containerd's address.
func apiIsClosed(address string) bool {
	conn, err := net.Dial("unix", address)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED)
}

// removalTurns bounds the containers that are removed at once during an outage, so that a containerd which starts gets some CPU.
type removalTurns chan struct{}

func newRemovalTurns() removalTurns { return make(removalTurns, 2*runtime.NumCPU()) }

// await waits for a turn. A removal that is stuck goes on without its turn, and so does not hold up other pods.
func (turns removalTurns) await() (done func()) {
	turns <- struct{}{}
	done = sync.OnceFunc(func() { <-turns })
	time.AfterFunc(timeouts.Stuck, done)
	return done
}
