package steady

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	// connectTimeout and maxBackoff are those of containerd's clients 2 and 1.7.
	connectTimeout = 10 * time.Second
	maxBackoff     = 3 * time.Second
	// socketPollInterval is how often a dial looks for a socket that does not exist yet.
	socketPollInterval = 10 * time.Millisecond
	// retryInterval keeps a Wait within half a second of containerd's return.
	retryInterval = 200 * time.Millisecond
)

// DialOptions returns options for containerd.WithDialOpts. Since that replaces
// the client's defaults, they are a complete set for containerd's Unix socket.
// A program may append its own.
func DialOptions(options ...Option) []grpc.DialOption {
	pacing := backoff.DefaultConfig
	pacing.MaxDelay = maxBackoff
	return []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: pacing, MinConnectTimeout: connectTimeout}),
		grpc.WithContextDialer(dial),
		// With these, the 1.7 client's New still fails if it cannot connect. Later
		// clients call grpc.NewClient, which ignores them.
		grpc.WithBlock(),
		grpc.FailOnNonTempDialError(true),
		grpc.WithReturnConnectionError(),
		grpc.WithChainUnaryInterceptor(Interceptor(options...)),
	}
}

// dial waits for a missing socket to appear, as programs that start together
// with containerd expect of its client.
func dial(ctx context.Context, address string) (net.Conn, error) {
	path := strings.TrimPrefix(address, "unix://")
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if !errors.Is(err, fs.ErrNotExist) {
			return conn, err
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(socketPollInterval):
		}
	}
}

// A reconnector overrides gRPC's backoff, which grows to many seconds in a long
// outage. It does so only while a Wait is pending, and no more often for many.
type reconnector struct {
	mu       sync.Mutex
	lastDial map[*grpc.ClientConn]time.Time
}

// pause returns after retryInterval, or sooner if conn has come back or ctx has ended.
func (r *reconnector) pause(ctx context.Context, conn *grpc.ClientConn) {
	ctx, cancel := context.WithTimeout(ctx, retryInterval)
	defer cancel()
	state := conn.GetState()
	if state == connectivity.TransientFailure && r.dialIsDue(conn) {
		conn.ResetConnectBackoff()
	}
	conn.WaitForStateChange(ctx, state)
}

func (r *reconnector) dialIsDue(conn *grpc.ClientConn) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for other, at := range r.lastDial {
		if time.Since(at) > retryInterval/2 {
			delete(r.lastDial, other)
		}
	}
	if _, recent := r.lastDial[conn]; recent {
		return false
	}
	if r.lastDial == nil {
		r.lastDial = map[*grpc.ClientConn]time.Time{}
	}
	r.lastDial[conn] = time.Now()
	return true
}
