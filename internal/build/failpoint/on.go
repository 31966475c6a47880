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

// ReachFor marks a named point in the work for a task, and fires it if it is armed.
func ReachFor(taskID, name string) {
	if dir == "" {
		return
	}
	if trace, err := os.OpenFile(filepath.Join(dir, "trace"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
		_, _ = trace.WriteString(name + "\n")
		_ = trace.Close()
	}
	fire(filepath.Join(dir, name))
	if taskID != "" {
		fire(filepath.Join(dir, name+"@"+taskID))
	}
}

func fire(trigger string) {
	content, err := os.ReadFile(trigger)
	action := strings.TrimSpace(string(content))
	// An empty file is still being written. Removal picks one winner among goroutines.
	if err != nil || action == "" || !strings.HasSuffix(action, "-always") && os.Remove(trigger) != nil {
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
	case "panic-always":
		panic("failpoint " + filepath.Base(trigger))
	default:
		panic("failpoint " + filepath.Base(trigger) + ": unknown action " + action)
	}
}
