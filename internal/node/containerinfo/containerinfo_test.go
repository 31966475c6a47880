package containerinfo

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
)

var created = time.Date(2026, 3, 1, 12, 0, 0, 123456789, time.UTC)

type service struct {
	containers.UnimplementedContainersServer
}

func (service) Get(ctx context.Context, request *containers.GetContainerRequest) (*containers.GetContainerResponse, error) {
	container := &containers.Container{CreatedAt: timestamppb.New(created)}
	switch namespace, _ := namespaces.Namespace(ctx); namespace + "/" + request.GetID() {
	case "shop/small":
	case "shop/large":
		container.Image = strings.Repeat("x", 4<<20)
	case "shop/stuck":
		<-ctx.Done()
	default:
		return nil, status.Error(codes.NotFound, "no such container")
	}
	return &containers.GetContainerResponse{Container: container}, nil
}

func TestGet(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "socket")
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	server := grpc.NewServer()
	containers.RegisterContainersServer(server, service{})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	for _, id := range []string{"small", "large"} {
		container, err := Get(socket, "shop", id, time.Minute)
		require.NoError(t, err)
		assert.Equal(t, created, container.CreatedAt)
	}
	_, err = Get(socket, "other", "small", time.Minute)
	require.ErrorContains(t, err, "the call failed")
	_, err = Get(socket, "shop", "stuck", 50*time.Millisecond)
	require.ErrorContains(t, err, "timeout")
	_, err = Get("", "shop", "small", time.Minute)
	require.Error(t, err)
}
