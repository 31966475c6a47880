// Package testnode holds what package shimtest shares with our own tests, and does not promise to others.
package testnode

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/namespaces"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

// StateDir is containerd's state directory, on the node's own /run.
const StateDir = "/run/containerd"

// Files is a node's directory. Its methods name what is in it.
type Files string

// SharedDir is mounted on /shared in containers.
func (f Files) SharedDir() string { return filepath.Join(string(f), "shared") }

// ConfigPath is containerd's configuration file. It may be rewritten between starts.
func (f Files) ConfigPath() string { return filepath.Join(string(f), "containerd.toml") }

// SettingsPath is the shim's settings file.
func (f Files) SettingsPath() string { return filepath.Join(string(f), "settings.toml") }

// ContainerdLog is the file that every run of containerd logs to.
func (f Files) ContainerdLog() string { return filepath.Join(string(f), "containerd.log") }

// Tail returns the end of a log, without the bulk of what containerd says at every start.
func Tail(path string) string {
	content, _ := os.ReadFile(path)
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(string(content))), func(line string) bool {
		return strings.Contains(line, "level=info") && strings.Contains(line, "loading plugin")
	})
	return strings.Join(lines[max(0, len(lines)-100):], "")
}

// WithDefaultNamespace gives ctx the namespace, unless it has one.
func WithDefaultNamespace(ctx context.Context, namespace string) context.Context {
	if own, ok := namespaces.Namespace(ctx); ok {
		namespace = own
	}
	return namespaces.WithNamespace(ctx, namespace)
}

// Dial returns a connection to containerd that connects on first use and reconnects promptly.
func Dial(address, defaultNamespace string) (*grpc.ClientConn, error) {
	const retry = 20 * time.Millisecond
	return grpc.NewClient("unix://"+address,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: retry, Multiplier: 1, MaxDelay: retry},
			// containerd listens before it serves, which takes long on an emulated machine.
			MinConnectTimeout: 10 * time.Minute,
		}),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return invoke(WithDefaultNamespace(ctx, defaultNamespace), method, request, reply, conn, opts...)
		}),
		grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, stream grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			return stream(WithDefaultNamespace(ctx, defaultNamespace), desc, conn, method, opts...)
		}),
	)
}
