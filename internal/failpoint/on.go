//go:build failpoints

package failpoint

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

var dir = os.Getenv("SANDBOX_FAILPOINTS")

// Reach marks a named point, and fires it if it is armed.
func Reach(name string) {
	if dir == "" {
		return
	}
	if trace, err := os.OpenFile(filepath.Join(dir, "trace"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
		_, _ = trace.WriteString(name + "\n")
		_ = trace.Close()
	}
	trigger := filepath.Join(dir, name)
	content, err := os.ReadFile(trigger)
	action := strings.TrimSpace(string(content))
	// An empty file is still being written. Removal picks one winner among goroutines.
	if err != nil || action == "" || os.Remove(trigger) != nil {
		return
	}
	switch action {
	case "crash":
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	case "stop":
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	default:
		panic("failpoint " + name + ": unknown action " + action)
	}
}
