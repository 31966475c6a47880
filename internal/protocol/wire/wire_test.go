package wire

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protowire"
)

// version1 has every message of protocol version 1, with every field set.
var version1 = []Message{
	&Hello{Protocol: 1, Version: "1.0.0", Namespace: "k8s.io", Group: "pod", Socket: "/run/s", Env: []string{"A=1", ""}, Debug: true},
	&Record{Key: "container/web", Value: []byte("{}")},
	&Exited{Process: "7", Pid: 4242, WaitStatus: 42 << 8, UnixNano: 1798200000123456789, CPUTime: time.Second, MaxRSS: 1 << 33, Samples: []string{"", "oom_kill 1\n"}},
	&Call{ID: 7, Service: "containerd.task.v3.Task", Method: "Wait", Payload: []byte{10, 1, 'a'}, Timeout: time.Minute, Crashes: 2, Abandoned: true},
	&Synced{},
	&Abandon{Call: 7},
	&Result{Fault: FaultExhausted, Message: "full", WaitStatus: 9, Output: []byte("out"), Log: []byte("log"), Pid: 4242, UnixNano: -1, Spooled: 64 << 20},
	&Ping{},
	&Terminating{},
	&Welcome{Pid: 99},
	&Pong{},
	&Commit{
		Records: []Record{{Key: "a", Value: bytes.Repeat([]byte("x"), 130)}, {Key: "b"}},
		Answers: []Answer{{Method: "State", Payload: []byte("q"), Response: []byte("r"), While: "7"}},
		Settled: []string{"7"}, Call: 8, Response: []byte("done"),
	},
	&Run{Call: 7, Step: "start", Path: "/bin/runc", Args: []string{"start", "web"}, Dir: "/b", LogFile: "/b/log", Timeout: time.Second},
	&Launch{
		Run: Run{Call: 7, Step: "create", Path: "/bin/runc"}, Process: "7", PidFile: "/b/pid", Journal: "/b/exit",
		Stdio: Stdio{
			Stdin: "/i", Stdout: "/o", Stderr: "/e", ConsoleSocket: "/c", UID: 1, GID: 2, SpoolDir: "/w", SpoolLimit: 3,
			Logger: Logger{Path: "/l", Args: []string{"k", ""}, Env: []string{"E=1"}, MustSignal: true},
		},
	},
	&Interrupt{Call: 7},
	&Signal{Call: 7, Step: "kill", Process: "3", Signal: 15},
	&Sample{Process: "7", Files: []string{"/f", ""}},
	&Resize{Process: "7", Width: 80, Height: 24},
	&CloseStdin{Process: "7"},
	&Seal{Process: "7"},
	&Release{Process: "7"},
	&Measure{},
	&Control{Command: "status", JSON: []byte("{}"), Error: "no"},
	&Flush{Process: "7", Stall: 1, Limit: 2},
	&Flush{Process: "7", Stall: 1, Limit: 2, ExpectReaders: true},
}

// version2 has what protocol version 2 added.
var version2 = []Message{
	&Welcome{Pid: 99, Rules: []MethodRule{
		{Method: "Pids", OnlyAfter: "Connect", Alias: "Probe", NeedsTask: true, ChecksServer: true},
		{Method: "Wait", LongPoll: true},
		{Method: "Shutdown", EndsConnection: true},
	}},
	&ShuttingDown{},
	&Relisten{},
}

// version3 has what protocol version 3 added.
var version3 = []Message{
	&Launch{Process: "7", Stdio: Stdio{SpoolLockFile: "/locks", SpoolTotal: 1 << 30, SpoolMinFree: 1 << 20}},
	&CountUnread{Process: "7"},
	&Result{Unread: 1 << 20},
	&AwaitOutput{Process: "7"},
}

// version4 has what protocol version 4 added.
var version4 = []Message{&Launch{Process: "7", Temporary: []string{"/a", "/b"}}}

// version5 has what protocol version 5 added.
var version5 = []Message{
	&Exited{Process: "7", Uptime: 3},
	&Seal{Process: "7", CutAfter: 2},
	&Exited{MayBeShutdown: true},
	&CheckShutdown{InUnit: true},
	&Launch{Pin: "/l"},
	&Launch{SpecFile: "/s", Spec: []byte("{}")},
	&Run{EndsWithServer: true},
}

func decode(b []byte) (Frame, error) { return ReadFrame(bufio.NewReader(bytes.NewReader(b))) }

// Running keepers read and write these bytes. The files are never to be changed.
func TestEachVersionIsReadAndWrittenUnchanged(t *testing.T) {
	checkGolden(t, "testdata/version1.txt", version1)
	checkGolden(t, "testdata/version2.txt", version2)
	checkGolden(t, "testdata/version3.txt", version3)
	checkGolden(t, "testdata/version4.txt", version4)
	checkGolden(t, "testdata/version5.txt", version5)
}

func checkGolden(t *testing.T, path string, messages []Message) {
	t.Helper()
	golden, err := os.ReadFile(path)
	require.NoError(t, err)
	lines := strings.Split(strings.TrimSpace(string(golden)), "\n")
	require.Len(t, lines, len(messages))
	for i, line := range lines {
		name, encoded, _ := strings.Cut(line, " ")
		want := Frame{Sequence: uint32(i), Message: messages[i]}
		require.Equal(t, name, fmt.Sprintf("%T", want.Message))
		b, err := hex.DecodeString(encoded)
		require.NoError(t, err)
		got, err := decode(b)
		require.NoError(t, err, name)
		assert.Equal(t, want, got, name)
		assert.Equal(t, b, want.Append(nil), name)
	}
}

func TestLaterVersionsMayAddFieldsAndKinds(t *testing.T) {
	b := Frame{Message: &Welcome{Pid: 5}}.Append(nil)
	b = protowire.AppendString(protowire.AppendTag(b, 20, protowire.BytesType), "new")
	b = protowire.AppendFixed64(protowire.AppendTag(b, 21, protowire.Fixed64Type), 1)
	b = protowire.AppendFixed32(protowire.AppendTag(b, 22, protowire.Fixed32Type), 1)
	binary.BigEndian.PutUint32(b, uint32(len(b)-headerSize))
	b = append(b, 0, 0, 0, 1, 0, 0, 0, 9, 200, 0xff)
	r := bufio.NewReader(bytes.NewReader(Frame{Message: &Ping{}}.Append(b)))

	for _, want := range []Frame{{Message: &Welcome{Pid: 5}}, {Sequence: 9}, {Message: &Ping{}}} {
		got, err := ReadFrame(r)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestBadFrames(t *testing.T) {
	_, err := decode([]byte{0xff, 0, 0, 0, 0, 0, 0, 0, kindPing})
	require.ErrorIs(t, err, ErrOversized)
	_, err = decode([]byte{0, 0, 0, 2, 0, 0, 0, 0, kindRecord, 10, 5})
	require.ErrorIs(t, err, ErrMalformed)

	// A commit that a crash cut short must not be applied in part.
	whole := Frame{Message: version1[11]}.Append(nil)
	for size := range whole {
		_, err := decode(whole[:size])
		require.Error(t, err, "%d bytes", size)
	}
}

func FuzzReadFrame(f *testing.F) {
	for _, m := range slices.Concat(version1, version2, version3, version4) {
		f.Add(Frame{Sequence: 1, Message: m}.Append(nil))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		frame, err := decode(input)
		if err != nil || frame.Message == nil {
			return
		}
		encoded := frame.Append(nil)
		again, err := decode(encoded)
		require.NoError(t, err)
		require.Equal(t, encoded, again.Append(nil))
	})
}

func TestSenderKeepsOrderAndNeverWaits(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	ours, theirs := os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "theirs")
	defer ours.Close()
	defer theirs.Close()

	// Far more than the socket holds, before anything is read.
	const count = 200
	sender := NewSender(ours)
	large := &Record{Value: bytes.Repeat([]byte("is written in part"), 100_000)}
	sender.Send(large)
	for i := range count {
		sender.Send(&Call{ID: uint64(i), Payload: make([]byte, 5000)})
	}
	r := bufio.NewReaderSize(theirs, BufferSize)
	first, err := ReadFrame(r)
	require.NoError(t, err)
	require.True(t, assert.ObjectsAreEqual(large, first.Message))
	for i := range count {
		frame, err := ReadFrame(r)
		require.NoError(t, err)
		require.Equal(t, &Call{ID: uint64(i), Payload: make([]byte, 5000)}, frame.Message)
	}

	// No backlog is too large, and AwaitFlushed lasts until the peer reads it.
	const mebibytes = 80
	record := &Record{Value: make([]byte, 1<<20)}
	for range mebibytes {
		sender.Send(record)
	}
	go func() {
		sender.AwaitFlushed()
		_ = ours.Close()
	}()
	n, err := io.Copy(io.Discard, r)
	require.NoError(t, err)
	assert.EqualValues(t, mebibytes*len(Frame{Message: record}.Append(nil)), n)
}

func TestAfterSentWaitsForAFullSocketAndSaysHowItEnded(t *testing.T) {
	for _, peerReads := range []bool{true, false} {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		require.NoError(t, err)
		ours, peer := os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "peer")
		sender, large, sent := NewSender(ours), Frame{Message: &Commit{Response: make([]byte, 1<<20)}}, make(chan bool, 1)
		sender.Write(large.Append)
		sender.AfterSent(func(ok bool) { sent <- ok })
		require.Empty(t, sent)
		if peerReads {
			_, err = io.ReadFull(peer, large.Append(nil))
		} else {
			err = peer.Close()
		}
		require.NoError(t, err)
		assert.Equal(t, peerReads, <-sent)
		_, _ = ours.Close(), peer.Close()
	}
}
