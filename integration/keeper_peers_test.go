package integration

// A test can play containerd and the server to a real keeper, to say things that
// neither says on demand.

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// A rawClient is a ttrpc connection to a shim that sends and reads only when told to.
type rawClient struct {
	net.Conn
	f    *harness.Fixture
	sent uint32
}

func dialRaw(f *harness.Fixture, socket string) *rawClient {
	f.T.Helper()
	conn, err := f.DialUnix(socket)
	f.Must(err)
	f.T.Cleanup(func() { _ = conn.Close() })
	f.Must(conn.SetDeadline(time.Now().Add(2 * harness.Patience())))
	return &rawClient{Conn: conn, f: f}
}

// request sends a request of the Task service. Its message may be nil.
func (c *rawClient) request(method string, message proto.Message) {
	c.f.T.Helper()
	payload, err := proto.Marshal(message)
	c.f.Must(err)
	body, err := proto.Marshal(&ttrpc.Request{Service: "containerd.task.v3.Task", Method: method, Payload: payload})
	c.f.Must(err)
	frame := requestFrame(uint32(len(body)), body)
	binary.BigEndian.PutUint32(frame[4:], 2*c.sent+1)
	c.sent++
	c.f.Must(errorOf(c.Write(frame)))
}

func (c *rawClient) responseCode() codes.Code {
	c.f.T.Helper()
	const headerSize = 10
	size := binary.BigEndian.Uint32(readBytes(c.f, c, headerSize))
	var response ttrpc.Response
	c.f.Must(proto.Unmarshal(readBytes(c.f, c, int(size)), &response))
	return codes.Code(response.GetStatus().GetCode())
}

// serverDirOf returns the directory of the server for an address in the node.
func serverDirOf(f *harness.Fixture, address string) rendezvous.Dir {
	f.T.Helper()
	var namespace unix.Stat_t
	f.Must(unix.Stat(f.ProcPath(1, "ns/mnt"), &namespace))
	return rendezvous.Dir(fmt.Sprintf("%s.sandbox/%d", address, namespace.Ino))
}

// A loneKeeper is a keeper in the node whose server is the test.
type loneKeeper struct {
	f      *harness.Fixture
	pid    int
	socket string
	log    *harness.Buffer

	listener *os.File
	link     *os.File
	frames   *bufio.Reader
	sequence uint32
}

// startLoneKeeper starts the keeper, and accepts its first connection.
func startLoneKeeper(f *harness.Fixture) *loneKeeper {
	f.T.Helper()
	address := filepath.Join(f.Dir, "lone")
	dir := serverDirOf(f, address)
	lock, listener, err := dir.Claim()
	f.Must(err)
	// The keeper cannot replace a mount point, and so bears with a test that is slow to answer.
	f.Must(f.Mount(string(dir), string(dir), "", unix.MS_BIND, ""))
	k := &loneKeeper{f: f, socket: filepath.Join(f.Dir, "sockets", "keeper"), log: new(harness.Buffer), listener: listener}
	f.Must(os.Mkdir(filepath.Dir(k.socket), 0o700))
	socket, err := unixsock.Listen(k.socket)
	f.Must(err)
	defer socket.Close()

	cmd := f.Command(f.Ctx, filepath.Join(harness.ShimDir(), version.KeeperBinary), "-namespace", "test", "-id", "lone", "-address", address, "-socket", k.socket)
	cmd.Env = append(cmd.Env, "GOMAXPROCS=1", wire.ServerEnv+"=/bin/false")
	cmd.ExtraFiles, cmd.Stderr = []*os.File{socket}, k.log
	f.Must(cmd.Start())
	exited := inBackground(cmd.Wait)
	f.T.Cleanup(func() {
		_, _ = cmd.Process.Kill(), exited()
		_, _, _ = k.link.Close(), listener.Close(), lock.Close()
		if f.T.Failed() {
			f.T.Log("the keeper's log:\n" + k.log.String())
		}
	})
	k.accept()
	k.pid = keeperPid(f, "lone")
	return k
}

// accept takes the keeper's next connection, and returns what it says between Hello and Synced.
func (k *loneKeeper) accept() (account []wire.Message) {
	k.f.T.Helper()
	k.f.Must(k.listener.SetDeadline(time.Now().Add(harness.Patience())))
	link, _, err := unixsock.Accept(k.listener)
	k.f.Must(err)
	k.f.Must(link.SetDeadline(time.Now().Add(2 * harness.Patience())))
	k.link, k.frames = link, bufio.NewReader(link)
	require.IsType(k.f.T, &wire.Hello{}, k.read().Message)
	for {
		m := k.read().Message
		if _, synced := m.(*wire.Synced); synced {
			return account
		}
		account = append(account, m)
	}
}

// reconnect closes the connection, and accepts the next.
func (k *loneKeeper) reconnect() []wire.Message {
	k.f.T.Helper()
	k.f.Must(k.link.Close())
	return k.accept()
}

// welcome names the node's init as the server. The keeper can tell that it is not one, and spares it.
func (k *loneKeeper) welcome(rules []wire.MethodRule) {
	k.f.T.Helper()
	k.send(&wire.Welcome{Pid: 1, Rules: rules})
	k.sync()
}

// holdTask stores what keeps a keeper from leaving, as an exited task would.
func (k *loneKeeper) holdTask() {
	k.f.T.Helper()
	k.send(&wire.Commit{Records: []wire.Record{{Key: "task", Value: []byte("state")}}})
	k.sync()
}

// sync returns once the keeper has handled all that was sent.
func (k *loneKeeper) sync() { k.order(&wire.Measure{}) }

func (k *loneKeeper) send(m wire.Message) {
	k.f.T.Helper()
	k.f.Must(errorOf(k.link.Write(wire.Frame{Message: m}.Append(nil))))
}

// begin sends an order, and returns a function that waits for its result. That skips other messages.
func (k *loneKeeper) begin(m wire.Message) func() *wire.Result {
	k.f.T.Helper()
	k.sequence++
	sequence := k.sequence
	k.f.Must(errorOf(k.link.Write(wire.Frame{Sequence: sequence, Message: m}.Append(nil))))
	return func() *wire.Result {
		k.f.T.Helper()
		for {
			if frame := k.read(); frame.Sequence == sequence {
				return frame.Message.(*wire.Result)
			}
		}
	}
}

func (k *loneKeeper) order(m wire.Message) *wire.Result {
	k.f.T.Helper()
	return k.begin(m)()
}

func (k *loneKeeper) read() wire.Frame {
	k.f.T.Helper()
	frame, err := wire.ReadFrame(k.frames)
	k.f.Must(err)
	return frame
}

// awaitReport skips to the keeper's next message of one type.
func awaitReport[M wire.Message](k *loneKeeper) M {
	k.f.T.Helper()
	for {
		if m, ok := k.read().Message.(M); ok {
			return m
		}
	}
}

// openCall makes a call that stays unanswered, for orders to belong to.
func (k *loneKeeper) openCall() uint64 {
	k.f.T.Helper()
	dialRaw(k.f, k.socket).request("Create", nil)
	return awaitReport[*wire.Call](k).ID
}

// shell is a step that runs a script in the shared directory.
func (k *loneKeeper) shell(call uint64, step, script string) *wire.Run {
	return &wire.Run{Call: call, Step: step, Path: "/bin/sh", Args: []string{"-c", script}, Dir: k.f.SharedDir()}
}

// launchOf leaves a process that sleeps.
func (k *loneKeeper) launchOf(call uint64, name string) *wire.Launch {
	return &wire.Launch{Run: *k.shell(call, name, "sleep 3600 & echo $! >"+name), Process: name, PidFile: filepath.Join(k.f.SharedDir(), name)}
}

// awaitHangUp waits until the keeper ends the connection.
func (k *loneKeeper) awaitHangUp() {
	k.f.T.Helper()
	k.f.Must(errorOf(io.Copy(io.Discard, k.frames)))
}
