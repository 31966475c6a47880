package integration

import (
	"os"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// nerdctl's logger polls both of its inputs, which the kernel refuses for /dev/null.
func TestLoggerOfATerminalHasAPipeForStderr(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	path := f.BinDir() + "/logger"
	f.Must(harness.InstallScript(`trap '' TERM; [ -p /proc/self/fd/4 ] && exec cat <&3 >>`+f.SharedDir()+`/log 5>&-`, path))
	task := f.Run(harness.Container{ID: "talks", Steps: "echo hello", Spec: []oci.SpecOpts{oci.WithTTY}}, cio.TerminalBinaryIO(path, nil))
	requireToldExit(f, task, 0)
	assert.Equal(t, "hello\r\n", sharedFile(f, "log"))
}

func TestLoggerThatKeepsQuittingIsReported(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "talks", Steps: "echo hello pause"}, logger(f, "quitter", "exit 3"))
	awaitLog(f, "the logging binary "+f.BinDir()+"/quitter of talks quit (exit status 3) and left output unread; restart 4")
	assert.NotContains(t, f.Logs(), "restart 3")
}

func TestLoggerOfAnExecAfterTheShimsDirectoryIsRemoved(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "bare", Steps: "pause"}, nil)
	f.Eventually("the directory is removed", func() bool { return os.RemoveAll(f.HostPath(f.Bundle("bare")+"/sandbox-shim")) == nil })
	requireExecExit(f, task, f.Exec(task, "exec", "echo hello exit 3", logger(f, "logger", `trap '' TERM; exec cat <&3 >>`+f.SharedDir()+`/log 5>&-`)), 3)
	assert.Equal(t, "hello\n", sharedFile(f, "log"))
}
