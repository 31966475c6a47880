package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// The tests in integration/waiting use a real containerd. These need replies that it does not give on demand.

// socketDir is shorter than a test's own directory, which can be too long for a socket.
func socketDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "proxy")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// proxyTo returns a connection through a proxy to a server that answers every call with handle.
func proxyTo(t *testing.T, hold time.Duration, handle grpc.StreamHandler) *grpc.ClientConn {
	dir := socketDir(t)
	upstream, err := net.Listen("unix", filepath.Join(dir, "upstream"))
	require.NoError(t, err)
	server := grpc.NewServer(grpc.UnknownServiceHandler(handle), grpc.MaxRecvMsgSize(anySize))
	go func() { _ = server.Serve(upstream) }()
	t.Cleanup(server.Stop)

	listener, err := Listen(t.Context(), filepath.Join(dir, "proxy"))
	require.NoError(t, err)
	served := make(chan error)
	go func() {
		served <- Serve(t.Context(), listener, Config{Address: upstream.Addr().String(), Root: dir, Hold: hold, Warn: func(err error) { t.Error(err) }})
	}()
	t.Cleanup(func() { assert.NoError(t, <-served) })

	conn, err := grpc.NewClient("unix://"+listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(anySize)))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

var bothWays = &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}

func TestEveryPartOfACallPasses(t *testing.T) {
	failure, err := status.New(codes.Aborted, "the end").WithDetails(wrapperspb.String("detail"))
	require.NoError(t, err)
	conn := proxyTo(t, time.Minute, func(_ any, call grpc.ServerStream) error {
		headers, _ := metadata.FromIncomingContext(call.Context())
		assert.Equal(t, []string{"application/grpc+proto"}, headers.Get("content-type"))
		_, hasDeadline := call.Context().Deadline()
		assert.True(t, hasDeadline)
		assert.NoError(t, call.SetHeader(metadata.MD{"header-bin": headers.Get("sent-bin")}))
		call.SetTrailer(metadata.Pairs("trailer", "last"))
		for {
			var message wrapperspb.BytesValue
			if err := call.RecvMsg(&message); errors.Is(err, io.EOF) {
				return failure.Err()
			} else if err := errors.Join(err, call.SendMsg(&message)); err != nil {
				return err
			}
		}
	})

	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(t.Context(), "sent-bin", "\x00", "sent-bin", "two"), time.Hour)
	defer cancel()
	call, err := conn.NewStream(ctx, bothWays, "/a.later.Service/Method")
	require.NoError(t, err)
	var reply wrapperspb.BytesValue
	// The last is over containerd's default limit, which an operator can raise.
	for _, size := range []int{0, 1, 17 << 20} {
		sent := bytes.Repeat([]byte{'x'}, size)
		require.NoError(t, call.SendMsg(wrapperspb.Bytes(sent)))
		require.NoError(t, call.RecvMsg(&reply))
		require.True(t, bytes.Equal(sent, reply.Value))
	}
	require.NoError(t, call.CloseSend())
	assert.True(t, proto.Equal(failure.Proto(), status.Convert(call.RecvMsg(&reply)).Proto()))
	headers, err := call.Header()
	require.NoError(t, err)
	assert.Equal(t, []string{"\x00", "two"}, headers.Get("header-bin"))
	assert.Equal(t, []string{"last"}, call.Trailer().Get("trailer"))
}

func TestCompressedCallPasses(t *testing.T) {
	conn := proxyTo(t, time.Minute, func(_ any, call grpc.ServerStream) error {
		var message wrapperspb.StringValue
		return errors.Join(call.RecvMsg(&message), call.SendMsg(&message))
	})
	var reply wrapperspb.StringValue
	require.NoError(t, conn.Invoke(t.Context(), "/s/Echo", wrapperspb.String("text"), &reply, grpc.UseCompressor("gzip")))
	assert.Equal(t, "text", reply.Value)
}

func TestOnlyItsCallerEndsACallThatHasArrived(t *testing.T) {
	const hold = 20 * time.Millisecond
	arrived, ended := make(chan struct{}), make(chan struct{})
	conn := proxyTo(t, hold, func(_ any, call grpc.ServerStream) error {
		if method, _ := grpc.Method(call.Context()); method == "/s/Connect" {
			return status.Error(codes.Aborted, "connected")
		}
		close(arrived)
		<-call.Context().Done()
		close(ended)
		return nil
	})
	for status.Code(conn.Invoke(t.Context(), "/s/Connect", wrapperspb.Bytes(nil), nil)) != codes.Aborted {
		t.Log("the proxy is still connecting")
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := conn.NewStream(ctx, bothWays, "/s/Long")
	require.NoError(t, err)
	<-arrived
	select {
	case <-ended:
		t.Fatal("the limit on holding has ended it")
	case <-time.After(10 * hold):
	}
	cancel()
	<-ended
}

func TestRecoveredExitAwaitsTheShimsReply(t *testing.T) {
	var waits atomic.Int32
	at := timestamppb.Now()
	conn := proxyTo(t, time.Minute, func(_ any, call grpc.ServerStream) error {
		switch method, _ := grpc.Method(call.Context()); {
		case strings.HasSuffix(method, "Containers/Get"):
			return call.SendMsg(&containers.GetContainerResponse{Container: &containers.Container{ID: "job"}})
		case strings.HasSuffix(method, "Tasks/Get"):
			return call.SendMsg(&tasks.GetResponse{Process: &tasktypes.Process{Pid: 7, Status: tasktypes.Status_STOPPED, ExitStatus: 42, ExitedAt: at}})
		case waits.Add(1) == 1:
			return status.Error(codes.Unavailable, "restarting")
		default:
			return call.SendMsg(&tasks.WaitResponse{ExitStatus: 42, ExitedAt: at})
		}
	})
	reply, err := tasks.NewTasksClient(conn).Wait(namespaces.WithNamespace(t.Context(), "test"), &tasks.WaitRequest{ContainerID: "job"})
	require.NoError(t, err)
	assert.EqualValues(t, 42, reply.ExitStatus)
	assert.EqualValues(t, 2, waits.Load())
}

func TestNewSocketIsTheOwnersAlone(t *testing.T) {
	path := filepath.Join(socketDir(t), "proxy")
	listener, err := Listen(t.Context(), path)
	require.NoError(t, err)
	defer listener.Close()
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.EqualValues(t, ownerOnly, info.Mode().Perm())
}
