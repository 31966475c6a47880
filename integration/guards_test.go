package integration

import (
	"bytes"
	"encoding/binary"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/ttrpc"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

func socketsOf(f *harness.Fixture, id string) (keeper, server string) {
	f.T.Helper()
	keeper, err := f.ShimSocket(id)
	f.Must(err)
	servers := f.ServerSockets()
	require.Len(f.T, servers, 1)
	return keeper, servers[0]
}

func dialAsNobody(f *harness.Fixture, socket string) (conn net.Conn, err error) {
	const nobody = 65534
	err = f.Do(func() error {
		// The bare system call changes only this thread, which is discarded.
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, nobody, nobody, nobody); errno != 0 {
			return errno
		}
		conn, err = net.Dial("unix", socket)
		return err
	})
	return conn, err
}

// requireHangUp checks that the peer closes a connection without having sent a byte.
func requireHangUp(f *harness.Fixture, conn net.Conn) {
	f.T.Helper()
	defer conn.Close()
	f.Must(conn.SetDeadline(time.Now().Add(harness.Patience())))
	answer, err := io.ReadAll(conn)
	if err != nil {
		require.ErrorIs(f.T, err, unix.ECONNRESET)
	}
	require.Empty(f.T, answer)
}

func TestSocketsRefuseOtherUsers(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "guarded", Steps: "pause"}, nil)
	keeper, server := socketsOf(f, "guarded")
	for _, socket := range []string{keeper, server} {
		assert.Equal(t, fs.FileMode(0o600), stat(f, f.HostPath(socket)).Mode().Perm(), socket)
		require.ErrorIs(t, errorOf(dialAsNobody(f, socket)), unix.EACCES, socket)

		// Should the modes ever be loosened, the peer's credentials still count.
		for path := socket; path != "/run" && path != f.Dir; path = filepath.Dir(path) {
			f.Must(os.Chmod(f.HostPath(path), 0o777))
		}
		conn, err := dialAsNobody(f, socket)
		f.Must(err)
		requireHangUp(f, conn)
	}

	conn, err := dialAsNobody(f, keeper)
	f.Must(err)
	client := ttrpc.NewClient(conn)
	defer client.Close()
	require.Error(t, errorOf(taskapi.NewTTRPCTaskClient(client).Kill(f.Ctx, &taskapi.KillRequest{ID: "guarded", Signal: uint32(unix.SIGKILL)})))
	requireRunning(f, task)
}

// requestFrame is a ttrpc frame that claims a length.
func requestFrame(length uint32, body []byte) []byte {
	const stream, request = 1, 1
	header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, length), stream)
	return append(append(header, request, 0), body...)
}

func TestBadFrameCostsOnlyItsConnection(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "steady", Steps: "await go exit 42"}, nil)
	waiting := beginWait(f, task)
	keeper, server := socketsOf(f, "steady")
	pids := []int{keeperPid(f, "steady"), serverPid(f)}
	junk := bytes.Repeat([]byte{0xff}, 64)
	send := func(socket string, frame []byte) *net.UnixConn {
		conn, err := f.DialUnix(socket)
		f.Must(err)
		f.Must(errorOf(conn.Write(frame)))
		return conn.(*net.UnixConn)
	}

	// As a ttrpc server does, the keeper skips a bad frame of any length, and answers for it.
	for code, body := range map[codes.Code][]byte{codes.ResourceExhausted: make([]byte, 4<<20+1), codes.InvalidArgument: junk} {
		client := dialRaw(f, keeper)
		f.Must(errorOf(client.Write(requestFrame(uint32(len(body)), body))))
		require.Equal(t, code, client.responseCode())
		client.request("State", &taskapi.StateRequest{ID: "steady"})
		require.Equal(t, codes.OK, client.responseCode())
		f.Must(client.Close())
	}
	endless := send(keeper, junk)
	f.Must(endless.CloseWrite())
	requireHangUp(f, endless)
	requireHangUp(f, send(server, junk))
	for _, socket := range []string{keeper, server} {
		// Half a frame holds nobody else up, and may be all that ever comes.
		unfinished := send(socket, []byte{0, 0})
		requireExecExit(f, task, f.Exec(task, "exec", "exit 1", nil), 1)
		f.Must(unfinished.CloseWrite())
		requireHangUp(f, unfinished)
	}

	// A sound frame with a bad request in it costs only that call.
	shim := f.Shim("steady")
	call := func(service, method string, request any) error {
		return shim.Call(f.Ctx, service, method, request, &emptypb.Empty{})
	}
	const service = "containerd.task.v3.Task"
	requireCode(t, codes.Unimplemented, call(service, "NoSuchMethod", &emptypb.Empty{}))
	requireCode(t, codes.Unimplemented, call("no.such.Service", "State", &emptypb.Empty{}))
	require.Error(t, call(service, "State", wrapperspb.Bytes(junk)))
	require.Error(t, call(service, "Exec", &taskapi.ExecProcessRequest{ID: "steady", ExecID: "no-spec"}))
	require.Error(t, call(service, "Update", &taskapi.UpdateTaskRequest{ID: "steady", Resources: &anypb.Any{Value: junk}}))
	require.Error(t, call(service, "Create", &taskapi.CreateTaskRequest{}))
	f.Must(call(service, "State", &taskapi.StateRequest{ID: "steady"}))

	assert.Equal(t, pids, []int{keeperPid(f, "steady"), serverPid(f)})
	endNow(f, "go", task).check(t, waiting.exit().At)
	requireExit(f, task, 42)
}

// containerd checks its identifiers, so these go to the shim directly.
func TestIdentifiersCannotNameAPath(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "steady", Steps: "pause"}, nil)
	shim := f.Shim("steady")
	spec, err := typeurl.MarshalAnyToProto(harness.ProcessSpec("exit 0"))
	f.Must(err)
	bundle := filepath.Join(f.Dir, "bundles", "of", "the", "test")
	f.Must(os.MkdirAll(bundle, 0o755))
	config, err := os.ReadFile(f.HostPath(f.Bundle("steady") + "/config.json"))
	f.Must(err)
	f.Must(os.WriteFile(bundle+"/config.json", config, 0o644))
	f.Must(os.Symlink(filepath.Join(f.Root(), "io.containerd.runtime.v2.task", f.Namespace, "steady"), bundle+"/work"))

	// Were one of these followed, it would still land in the node's own directories.
	for _, name := range []string{"../../escaped", "sub/escaped", filepath.Join(f.Dir, "escaped"), "..", "escaped\x00"} {
		requireCode(t, codes.InvalidArgument, errorOf(shim.Create(f.Ctx, &taskapi.CreateTaskRequest{ID: name, Bundle: bundle})))
		requireCode(t, codes.InvalidArgument, errorOf(shim.Exec(f.Ctx, &taskapi.ExecProcessRequest{ID: "steady", ExecID: name, Spec: spec})))
		if strings.Contains(name, "\x00") {
			continue
		}
		for _, action := range []string{"start", "delete"} {
			for _, identity := range [][2]string{{name, "fine"}, {"fine", name}} {
				cmd := f.Command(f.Ctx, version.ShimBinary, "-namespace", identity[0], "-id", identity[1], "-address", f.Address(), action)
				cmd.Dir = bundle
				cmd.Env = append(cmd.Env, "TTRPC_ADDRESS="+f.Address()+".ttrpc")
				// delete knows a run by its bundle, and has no use for either name.
				if _, err := cmd.Output(); action == "start" {
					assert.ErrorContains(t, err, "must match", "%q", identity)
				}
			}
		}
	}

	for _, dir := range []string{f.Dir, f.HostPath("/run")} {
		_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
			assert.NotContains(t, path, "escaped")
			return nil
		})
	}
	assert.Len(t, f.Keepers(), 1)
	requireRunning(f, task)
}
