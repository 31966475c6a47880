package exitfeed

import (
	"bufio"
	"context"
	"errors"
	"io/fs"
	"log"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
)

const (
	pollInterval = 500 * time.Millisecond
	// connectionAge bounds the memory of both ends, which remember each run of a connection even after retention has taken it.
	connectionAge = 24 * time.Hour
)

// Listen makes a socket that any user can reach through a mount of its directory, but only the caller by its path.
func Listen(path string) (net.Listener, error) {
	mounted := filepath.Dir(path)
	private := filepath.Dir(mounted)
	if err := os.MkdirAll(mounted, 0o700); err != nil {
		return nil, err
	}
	// The kubelet may have made both directories.
	if err := errors.Join(os.Chmod(private, 0o700), os.Chmod(mounted, 0o755)); err != nil {
		return nil, err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o666); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// A Server is the installer's end.
type Server struct {
	// Node is put in each line.
	Node string
	// FindLedger is called for each connection.
	FindLedger func(context.Context) (ledgerfile.Dir, error)
}

// Serve serves one connection at a time, which bounds what an agent can cost. It closes the listener when ctx ends.
func (s Server) Serve(ctx context.Context, listener net.Listener) error {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	var trouble troubleLog
	for {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		trouble.note("the agent gets no exits for now", s.feed(ctx, conn))
	}
}

// feed returns nil if the agent has gone, or the connection has had its time.
func (s Server) feed(ctx context.Context, conn net.Conn) error {
	ctx, hangUp := context.WithTimeout(ctx, connectionAge)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go func() {
		_, _ = conn.Read(make([]byte, 1)) // The agent sends nothing, so this returns when it goes.
		hangUp()
	}()

	dir, err := s.FindLedger(ctx)
	if err != nil {
		return err
	}
	reported := map[string]bool{}
	reader, err := ledgerscan.New(dir, ledgerscan.Query{StartFailures: true, Restarts: true}, func(_ ledgerfile.Key, path string, err error) {
		if !reported[path] {
			reported[path] = true
			log.Print(safetext.Printable(path + ": " + err.Error()))
		}
	})
	if err != nil {
		return err
	}
	filter := ledgerscan.Filter{Match: func(r *ledgerfile.Record) bool { return !ledgerfile.IsRoutinePause(*r) }}
	out := bufio.NewWriter(conn)
	for first := true; ; first = false {
		for run, err := range reader.Exits(filter) {
			if err != nil {
				return err
			}
			line := exitline.New(*run)
			line.Node = s.Node
			if safetext.WriteJSON(out, line) != nil {
				return nil
			}
		}
		if first {
			_ = out.WriteByte('\n') // Flush has the error too.
		}
		if out.Flush() != nil || !sleep(ctx, pollInterval) {
			return nil
		}
	}
}

func sleep(ctx context.Context, pause time.Duration) (completed bool) {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pause):
		return true
	}
}

// A troubleLog logs an error once, however often it comes in a row.
type troubleLog struct{ last string }

func (t *troubleLog) note(effect string, err error) {
	if err == nil {
		t.last = ""
	} else if err.Error() != t.last {
		t.last = err.Error()
		log.Printf("%s: %v", effect, err)
	}
}
