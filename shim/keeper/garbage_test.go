package keeper

import (
	"encoding/binary"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/frames"
)

// socketPair closes only the second end, since the keeper closes its own.
func socketPair(t *testing.T) (keepers, peers *os.File) {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	keepers, peers = os.NewFile(uintptr(pair[0]), "keeper"), os.NewFile(uintptr(pair[1]), "peer")
	t.Cleanup(func() { _ = peers.Close() })
	return keepers, peers
}

// payload has the length of a container's ID. A short string could be made on the stack.
var payload = strings.Repeat("a", 64)

func requestFor(method string) []byte {
	body := wire.AppendBytes(wire.AppendBytes(wire.AppendBytes(nil, 1, "containerd.task.v3.Task"), 2, method), 3, payload)
	return append(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), 0, 0, 0, 1, 1, 0), body...)
}

func TestPollingLeavesNoGarbage(t *testing.T) {
	response := make([]byte, 3000)
	k := &keeper{
		calls:   map[uint64]*call{},
		records: map[string][]byte{"task": []byte("keeps the keeper from ending the test's process")},
		answers: map[question]answer{{"State", payload}: {response: response}},
	}
	toServer, server := socketPair(t)
	toContainerd, containerd := socketPair(t)
	go k.serveLink(&link{conn: toServer, sender: wire.NewSender(toServer)}, nil)
	go k.serveClient(&client{sender: wire.NewSender(toContainerd)}, toContainerd)
	reports := wire.NewReader(server)
	for range 3 { // Hello, the record and Synced
		_, err := wire.ReadFrame(reports)
		require.NoError(t, err)
	}

	// The test's own part must allocate nothing either.
	must := func(_ int, err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	state, stats := requestFor("State"), requestFor("Stats")
	want := frames.AppendResponse(nil, 1, response)
	got, buffer, commit := make([]byte, len(want)), make([]byte, wire.BufferSize), &wire.Commit{Response: response}
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		must(containerd.Write(state))
		must(io.ReadFull(containerd, got))

		const overlapping = 3
		for range overlapping {
			must(containerd.Write(stats))
			must(server.Read(buffer))
		}
		for range overlapping {
			commit.Call++
			must(server.Write(wire.Frame{Message: commit}.Append(buffer[:0])))
			must(io.ReadFull(containerd, got))
		}
	}))
	assert.Equal(t, want, got)
}
