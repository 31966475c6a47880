//go:build failpoints

package failpoint

import (
	"os"
	"path/filepath"
	"runtime"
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
	if err != nil || action == "" || action != "crash-always" && os.Remove(trigger) != nil {
		return
	}
	switch action {
	case "crash", "crash-always":
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	case "stop":
		// Sent to the process, it could reach another thread while this one ran on.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		_ = syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.SIGSTOP)
	default:
		panic("failpoint " + name + ": unknown action " + action)
	}
}
