package exitfeed

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"net"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
)

const redialPause = time.Second

// A Follower is the agent's end.
type Follower struct {
	// Visit gets each run once, and once more if a restart has made it a failure. The text ends with its newline.
	Visit func(line exitline.Line, text []byte)
	// CaughtUp is called whenever a connection has brought all that the ledger had.
	CaughtUp func()

	visited map[uint64]struct{}
	trouble troubleLog
}

var visitSeed = maphash.MakeSeed()

// Follow reads the feed at a path, and connects again whenever it is lost, until ctx ends.
func (f *Follower) Follow(ctx context.Context, path string) {
	f.visited = map[uint64]struct{}{}
	for err := f.read(ctx, path); ctx.Err() == nil; err = f.read(ctx, path) {
		f.trouble.note("waiting for the node's installer, which reads the ledger", err)
		sleep(ctx, redialPause)
	}
}

func (f *Follower) read(ctx context.Context, path string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	inLedger := map[uint64]struct{}{}
	for lines := bufio.NewReader(conn); ; {
		text, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return errors.New("it has closed the connection") // A line that was cut short comes again.
		} else if err != nil {
			return err
		}
		if len(text) == 1 {
			f.visited = inLedger // This forgets what retention has taken.
			f.trouble.note("", nil)
			f.CaughtUp()
			continue
		}
		var line exitline.Line
		if err := json.Unmarshal(text, &line); err != nil {
			return fmt.Errorf("it has sent a line that is no run's: %w", err)
		}
		key := maphash.String(visitSeed, fmt.Sprint(line.RunID, line.Failed))
		if _, repeat := f.visited[key]; !repeat {
			f.Visit(line, text)
		}
		f.visited[key], inLedger[key] = struct{}{}, struct{}{}
	}
}
