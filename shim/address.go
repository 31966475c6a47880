package shim

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// absoluteAddress resolves the path of one of containerd's sockets. containerd
// passes it on as configured, so a relative one starts from its working
// directory, which is not ours. containerd is our parent, unless a wrapper
// script stands between.
func absoluteAddress(address string) (string, error) {
	if filepath.IsAbs(strings.TrimPrefix(address, "unix://")) {
		return strings.TrimPrefix(address, "unix://"), nil
	}
	for pid := os.Getppid(); pid > 0; pid = proc.Parent(pid) {
		dir, err := os.Readlink(fmt.Sprintf("/proc/%d/cwd", pid))
		if err != nil {
			break
		}
		path := filepath.Join(dir, address)
		if info, err := os.Stat(path); err == nil && info.Mode().Type() == os.ModeSocket {
			return path, nil
		}
	}
	return "", fmt.Errorf("%q is not an absolute path, and names no socket in containerd's working directory", address)
}
