package exitfeed

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

const caughtUp = "caught up"

type node struct {
	*testing.T
	ledger, socket string
}

func newNode(t *testing.T) node {
	t.Parallel()
	dir, err := os.MkdirTemp("", "feed") // A test's name would make the socket's path too long.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return node{t, filepath.Join(dir, "ledger"), filepath.Join(dir, "private/feed/exits.sock")}
}

// background returns a function that stops the work and waits for it.
func (n node) background(work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(n.Context())
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	stop = func() { cancel(); running.Wait() }
	n.Cleanup(stop)
	return stop
}

// serve fails to find the ledger once for each of the errors.
func (n node) serve(failures ...error) (stop func()) {
	listener, err := Listen(n.socket)
	require.NoError(n, err)
	server := Server{Node: "node-1", FindLedger: func(context.Context) (dir ledgerfile.Dir, err error) {
		if len(failures) > 0 {
			err, failures = failures[0], failures[1:]
		}
		return ledgerfile.Dir(n.ledger), err
	}}
	return n.background(func(ctx context.Context) { assert.NoError(n, server.Serve(ctx, listener)) })
}

// follow returns a function that requires what the follower gets next.
func (n node) follow() (expect func(...string), stop func()) {
	got := make(chan string, 100)
	follower := Follower{CaughtUp: func() { got <- caughtUp }, Visit: func(line exitline.Line, text []byte) {
		assert.Equal(n, "node-1", line.Node)
		assert.Regexp(n, `^\{[ -~]*\}\n$`, string(text))
		got <- line.ID + " " + line.Reason
	}}
	return func(wanted ...string) {
		n.Helper()
		for _, want := range wanted {
			select {
			case next := <-got:
				require.Equal(n, want, next)
			case <-time.After(time.Minute):
				require.FailNow(n, "the follower did not get: "+want)
			}
		}
	}, n.background(func(ctx context.Context) { follower.Follow(ctx, n.socket) })
}

func (n node) put(id string, code uint32, ago time.Duration, changes ...func(*ledgerfile.Record)) {
	run := ledgertest.Exited(n, id, code, time.Now().Add(-ago))
	for _, change := range changes {
		change(&run)
	}
	ledgertest.Put(n, n.ledger, run)
}

func TestNoRunIsMissedOrRepeatedWhenTheInstallerRestarts(t *testing.T) {
	n := newNode(t)
	expect, _ := n.follow()
	n.put("before", 0, time.Hour)
	stop := n.serve(errors.New("containerd is down"))
	expect("before completed", caughtUp)
	n.put("live", 1, 0)
	expect("live error")

	stop()
	n.put("meanwhile", 1, 48*time.Hour) // The clock has been set back.
	n.serve()
	expect("meanwhile error", caughtUp)
}

func TestTheNextAgentGetsEveryRun(t *testing.T) {
	n := newNode(t)
	n.serve()
	expect, stop := n.follow()
	expect(caughtUp)
	n.put("first", 1, time.Minute, func(r *ledgerfile.Record) { r.Image = "a\n\x1b[2J\u009b\u202e\x7f" })
	expect("first error")
	stop()

	expect, _ = n.follow()
	expect("first error", caughtUp)
}

func TestAStoppedRunComesAgainWithItsNextAttempt(t *testing.T) {
	n := newNode(t)
	attempt := func(number uint32, stop ledgerfile.Stop) func(*ledgerfile.Record) {
		return func(r *ledgerfile.Record) {
			r.Identity, r.Stop = ledgerfile.Identity{PodNamespace: "shop", PodName: "web", ContainerName: "app", Attempt: &number}, stop
		}
	}
	n.put("pause", 137, time.Hour, func(r *ledgerfile.Record) { r.Pause, r.Stop = true, ledgerfile.StopKilled })
	n.put("probed", 0, time.Minute, attempt(0, ledgerfile.StopRequested))
	stop := n.serve()
	expect, _ := n.follow()
	expect("probed stopped", caughtUp)
	n.put("stubborn", 137, 30*time.Second, attempt(1, ledgerfile.StopEscalated))
	expect("probed restarted", "stubborn stop_ignored")

	// A run that had failed already is no news for having been restarted.
	stop()
	n.put("last", 0, 0, attempt(2, ledgerfile.StopNone))
	n.serve()
	expect("last completed", caughtUp)
}

func TestOnlyAMountLeadsOtherUsersToTheSocket(t *testing.T) {
	n := newNode(t)
	mounted := filepath.Dir(n.socket)
	require.NoError(t, os.MkdirAll(mounted, 0o755))
	require.NoError(t, os.WriteFile(n.socket, nil, 0o600))
	n.serve()
	for path, want := range map[string]os.FileMode{filepath.Dir(mounted): 0o700, mounted: 0o755, n.socket: 0o666} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, want, info.Mode().Perm(), path)
	}
}
