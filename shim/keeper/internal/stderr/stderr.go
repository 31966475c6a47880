// Package stderr is the keeper's log, which containerd copies to its own.
package stderr

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// Printf writes a line to the bundle's log FIFO. It bypasses os.Stderr, which would wait for a reader.
func Printf(format string, args ...any) {
	_, _ = unix.Write(unix.Stderr, fmt.Appendf(nil, version.KeeperBinary+": "+format+"\n", args...))
}
