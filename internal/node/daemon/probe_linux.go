package daemon

import (
	"context"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// Probe returns who listens on a socket. The pid is 0 if that process is in another
// pid namespace. containerd's client would wait for a missing socket to appear.
func Probe(ctx context.Context, socket string) (*unix.Ucred, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, fmt.Errorf("cannot reach containerd: %w", err)
	}
	defer conn.Close()
	return unixsock.Credentials(conn.(*net.UnixConn))
}
