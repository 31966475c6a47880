// Package daemon holds what package reattach, sandboxctl and the installer need to know about containerd.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

// Root asks containerd for its root directory. It does not say so directly, but
// its content store lies right below it.
func Root(ctx context.Context, client *containerd.Client) (string, error) {
	response, err := client.IntrospectionService().Plugins(ctx, fmt.Sprintf("type==%s,id==content", plugins.ContentPlugin))
	if err != nil {
		return "", fmt.Errorf("ask containerd for its root: %w", err)
	}
	for _, plugin := range response.Plugins {
		if root := plugin.Exports["root"]; root != "" {
			return filepath.Dir(root), nil
		}
	}
	return "", fmt.Errorf("containerd has no local content store to reveal its root: %w", errdefs.ErrNotImplemented)
}

// ErrClosed means that the caller has closed its client.
var ErrClosed = errors.New("the containerd client is closed")

// Permanent returns nil if another try may cure err, an errdefs error from client.
// Otherwise it returns the error to give up with.
//
// It lists what is permanent, because a daemon or a shim that is going away can
// fail a call with nearly any code.
func Permanent(client *containerd.Client, err error) error {
	switch {
	case errdefs.IsNotFound(err), errdefs.IsPermissionDenied(err), errdefs.IsUnauthorized(err),
		errdefs.IsInvalidArgument(err), errdefs.IsFailedPrecondition(err), errdefs.IsNotImplemented(err):
		return err
	case errdefs.IsUnavailable(err) && strings.Contains(err.Error(), "connect: permission denied"):
		// gRPC passes on only the text of a failed dial.
		return fmt.Errorf("%w: %s", errdefs.ErrPermissionDenied, err.Error())
	}
	if conn := connection(client); conn != nil && conn.GetState() == connectivity.Shutdown {
		return ErrClosed
	}
	return nil
}

// Redial makes client try to connect now. After a long outage, gRPC would take its time.
func Redial(client *containerd.Client) {
	if conn := connection(client); conn != nil {
		conn.ResetConnectBackoff()
	}
}

func connection(client *containerd.Client) *grpc.ClientConn {
	conn, _ := client.Conn().(*grpc.ClientConn)
	return conn
}
