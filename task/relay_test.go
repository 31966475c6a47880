package task

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// One pod's flood of calls does not keep the server from reading another pod's exit.
func TestBacklogOfOneKeeperGivesOthersATurn(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const flood = 100 * framesPerTurn
	neighbour, toNeighbour, err := os.Pipe()
	require.NoError(t, err)
	defer neighbour.Close()
	defer toNeighbour.Close()
	conn, err := neighbour.SyscallConn()
	require.NoError(t, err)

	var handled atomic.Int64
	waiting, heardAfter := make(chan struct{}), make(chan int64, 1)
	go func() {
		woken := false
		_ = conn.Read(func(uintptr) bool {
			if woken {
				heardAfter <- handled.Load()
				return true
			}
			woken = true
			close(waiting)
			return false
		})
	}()
	<-waiting

	frames := bytes.Repeat(wire.Frame{Message: &wire.Terminating{}}.Append(nil), flood)
	err = readInTurns(bufio.NewReader(bytes.NewReader(frames)), func(wire.Frame) {
		if handled.Add(1) == 1 {
			_, err := toNeighbour.WriteString("exit")
			require.NoError(t, err)
		}
	})
	require.ErrorIs(t, err, io.EOF)
	require.EqualValues(t, flood, handled.Load())
	require.Less(t, <-heardAfter, int64(flood/10))
}
