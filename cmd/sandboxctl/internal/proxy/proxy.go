// Package proxy serves containerd's gRPC API on a second socket, where a restart
// of containerd fails no Wait. docs/proxy.md describes it.
package proxy

import (
	"context"
	"errors"
	"math"
	"net"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	grpcproxy "github.com/siderolabs/grpc-proxy/proxy"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/encoding/gzip" // containerd accepts compressed calls.
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/reattach"
)

const (
	// redialInterval bounds how long a held call lags behind containerd's return.
	redialInterval = 100 * time.Millisecond
	// handshakeTimeout is what containerd's own client allows it.
	handshakeTimeout = 10 * time.Second
	// anySize leaves the limits on messages to containerd and its clients.
	anySize = math.MaxInt32
)

// Config describes a proxy.
type Config struct {
	// Address is the absolute path of containerd's socket.
	Address string
	// Root is containerd's root directory. If it is empty, containerd is asked.
	Root string
	// Hold is how long a new call waits for containerd.
	Hold time.Duration
	// Warn is told of faults that do not stop the proxy.
	Warn func(error)
}

// Serve runs a proxy until ctx ends. It closes the listener.
func Serve(ctx context.Context, listener *net.UnixListener, config Config) error {
	defer listener.Close()
	gate, err := newGate(listener.Addr().String(), config.Address)
	if err != nil {
		return err
	}
	defer gate.close()
	upstream, err := dial(config.Address, gate)
	if err != nil {
		return err
	}
	defer upstream.Close()
	client, err := containerd.NewWithConn(upstream)
	if err != nil {
		return err
	}

	server := grpc.NewServer(
		grpc.ForceServerCodecV2(grpcproxy.Codec()),
		grpc.MaxRecvMsgSize(anySize),
		grpc.StreamInterceptor(gate.intercept),
		grpc.UnknownServiceHandler(newForwarder(upstream, config).forward),
	)
	waiter{client, reattach.New(client, reattach.Options{Root: config.Root})}.register(server)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		gate.follow(ctx, config.Warn)
		server.Stop()
		return nil
	})
	group.Go(func() error {
		if err := server.Serve(peerListener{listener}); !errors.Is(err, grpc.ErrServerStopped) {
			return err
		}
		return nil
	})
	return group.Wait()
}

// dial returns the one connection to containerd. It has no retry policy, so gRPC
// sends a call again only if it knows that containerd has not seen it.
func dial(address string, gate *gate) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", address)
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithIdleTimeout(0),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: redialInterval, Multiplier: 1, MaxDelay: redialInterval},
			MinConnectTimeout: handshakeTimeout,
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(anySize)),
		// Every forwarded call is a stream. The unary calls are the waiter's, which does its own waiting.
		grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, conn, method, append(options,
				grpc.WaitForReady(true), grpc.ForceCodecV2(grpcproxy.Codec()), grpc.CallContentSubtype("proto"))...)
			if err != nil {
				return nil, err
			}
			// If the call was held, containerd may have come back with other
			// permissions. It has been sent no message yet.
			if err := gate.admit(ctx); err != nil {
				return nil, err
			}
			return stream, nil
		}),
	)
}

// A forwarder passes calls on without decoding them.
type forwarder struct {
	upstream *grpc.ClientConn
	relay    grpc.StreamHandler
	hold     time.Duration
	// heldTooLong is the error of a call that containerd did not come back for.
	heldTooLong error
}

func newForwarder(upstream *grpc.ClientConn, config Config) forwarder {
	backends := []grpcproxy.Backend{&grpcproxy.SingleBackend{
		GetConn: func(ctx context.Context) (context.Context, *grpc.ClientConn, error) {
			return withCallersHeaders(ctx), upstream, nil
		},
	}}
	return forwarder{
		upstream: upstream,
		relay: grpcproxy.TransparentHandler(func(context.Context, string) (grpcproxy.Mode, []grpcproxy.Backend, error) {
			return grpcproxy.One2One, backends, nil
		}),
		hold:        config.Hold,
		heldTooLong: status.Errorf(codes.Unavailable, "sandboxctl proxy: containerd at %s did not accept a connection within %s", config.Address, config.Hold),
	}
}

func (f forwarder) forward(server any, call grpc.ServerStream) error {
	ctx, cancel := context.WithCancelCause(call.Context())
	defer cancel(nil)
	// A call that has reached containerd ends with its connection. So one that is
	// still here without a connection is being held.
	limit := time.AfterFunc(f.hold, func() {
		if f.upstream.GetState() != connectivity.Ready {
			cancel(f.heldTooLong)
		}
	})
	defer limit.Stop()
	err := f.relay(server, streamWithContext{call, ctx})
	if err != nil && errors.Is(context.Cause(ctx), f.heldTooLong) {
		return f.heldTooLong
	}
	return err
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

// withCallersHeaders passes on the namespace, the lease and all other metadata.
func withCallersHeaders(ctx context.Context) context.Context {
	headers, _ := metadata.FromIncomingContext(ctx)
	return metadata.NewOutgoingContext(ctx, headers)
}
