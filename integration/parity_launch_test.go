package integration

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// encodeOptions returns runtime options as containerd writes them to a shim's stdin.
func encodeOptions(f *harness.Fixture, options any) []byte {
	f.T.Helper()
	if options == nil {
		return nil
	}
	packed, err := typeurl.MarshalAnyToProto(options)
	f.Must(err)
	encoded, err := proto.Marshal(packed)
	f.Must(err)
	return encoded
}

func TestParityInfoAndVersion(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	for _, flag := range []string{"-v", "-version"} {
		assert.Contains(t, f.Output(shimBinaryName(), flag), shimBinaryName())
	}

	other, file := filepath.Join(f.BinDir(), "other"), filepath.Join(f.Dir, "options.toml")
	f.Must(harness.InstallScript(`echo '{"ociVersionMax": "9.9.9"}'`, other))
	f.Must(os.WriteFile(file, []byte("BinaryName = 'other'"), 0o600))
	info := func(options any) (*types.RuntimeInfo, features.Features) {
		cmd := f.Command(f.Ctx, shimBinaryName(), "-info")
		cmd.Stdin = bytes.NewReader(encodeOptions(f, options))
		out, err := cmd.Output()
		f.Must(err)
		var reply types.RuntimeInfo
		f.Must(proto.Unmarshal(out, &reply))
		var supported features.Features
		if reply.Features != nil {
			f.Must(typeurl.UnmarshalTo(reply.Features, &supported))
		}
		return &reply, supported
	}

	reply, supported := info(nil)
	assert.Equal(t, harness.Runtime(), reply.Name)
	assert.NotEmpty(t, reply.GetVersion().GetVersion())
	require.NotNil(t, supported.Linux)
	assert.Contains(t, supported.Linux.Namespaces, "user")

	reply, supported = info(&runcoptions.Options{BinaryName: "false"})
	assert.NotNil(t, reply.Options)
	assert.Zero(t, supported, "a runtime that cannot list its features")

	for _, options := range []any{
		&runcoptions.Options{BinaryName: other},
		&runtimeoptions.Options{ConfigBody: []byte("BinaryName = 'other'")},
		&runtimeoptions.Options{ConfigPath: file},
	} {
		_, supported = info(options)
		assert.Equal(t, "9.9.9", supported.OCIVersionMax, "%v", options)
	}
}

func TestParityPodsAndSockets(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{Config: "[plugins.'io.containerd.shim.v1.manager']\nsocket_dir = '/run/shims'"})
	const group, sandbox = "io.containerd.runc.v2.group", "io.kubernetes.cri.sandbox-id"
	shimOf := func(id string, annotations map[string]string) int {
		f.Run(harness.Container{ID: id, Steps: "pause", Spec: []oci.SpecOpts{oci.WithAnnotations(annotations)}}, nil)
		return shimPidOf(f, id)
	}
	first := shimOf("first", nil)
	assert.Equal(t, first, shimOf("by-sandbox", map[string]string{sandbox: "first"}))
	assert.Equal(t, first, shimOf("by-group", map[string]string{group: "first", sandbox: "other"}))
	alone := shimOf("alone", map[string]string{group: "apart", sandbox: "first"})
	assert.NotEqual(t, first, alone)

	socket, err := f.ShimSocket("alone")
	f.Must(err)
	assert.Equal(t, "/run/shims", filepath.Dir(socket))
	stat, err := os.Stat(f.HostPath(socket))
	f.Must(err)
	assert.Equal(t, os.ModeSocket|0o600, stat.Mode())

	// A socket that nobody listens on is replaced.
	c, err := f.Client.LoadContainer(f.Ctx, "alone")
	f.Must(err)
	task, err := c.Task(f.Ctx, nil)
	f.Must(err)
	f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
	f.Wait(task)
	f.Delete(task)
	f.Must(f.AwaitEnd(f.Ctx, alone))
	f.Must(unix.Mknod(f.HostPath(socket), unix.S_IFSOCK|0o600, 0))
	shimOf("again", map[string]string{group: "apart"})
	again, err := f.ShimSocket("again")
	f.Must(err)
	assert.Equal(t, socket, again)
}

func TestParityShimProcess(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{
		Env:            []string{"NOTIFY_SOCKET=/run/notify", "INHERITED=yes"},
		RuntimeWrapper: `echo "$verb ${NOTIFY_SOCKET-unset} $INHERITED" >>"$shared/environments"`,
	})
	processes := f.Processes()
	daemon := processes[slices.IndexFunc(processes, func(p harness.Process) bool { return p.Name == "containerd" })].Pid
	f.Must(os.WriteFile(f.ProcPath(daemon, "oom_score_adj"), []byte("500"), 0))
	task := f.Run(harness.Container{ID: "task", Steps: "await go exit 12"}, nil)
	f.Wait(f.Exec(task, "e", "exit 0", nil))
	shim := shimPidOf(f, "task")

	assert.Equal(t, "501", procText(f, shim, "oom_score_adj"))
	_, afterName, _ := strings.Cut(procText(f, shim, "stat"), ") ")
	assert.Equal(t, strconv.Itoa(shim), strings.Fields(afterName)[2], "the shim's process group")
	environments := strings.Split(sharedText(f, "environments"), "\n")
	assert.Subset(t, environments, []string{"create unset yes", "start unset yes", "exec unset yes"})

	f.Must(f.Signal(shim, syscall.SIGUSR1))
	f.Eventually("the shim's stacks are in containerd's log", func() bool {
		log, _ := os.ReadFile(f.ContainerdLog())
		return bytes.Contains(log, []byte("goroutine 1 "))
	})
	for _, server := range f.Servers() {
		f.Must(f.Signal(server.Pid, syscall.SIGUSR1))
		f.Eventually("the server's stacks are in its log", func() bool { return strings.Contains(f.ServerLog(), "goroutine 1 ") })
		assert.True(t, f.Alive(server.Pid))
	}

	// Far more than the log's FIFO holds, with nobody to read it.
	direct := f.Shim("task")
	f.Down(syscall.SIGKILL)
	for range 200 {
		f.Must(f.Signal(shim, syscall.SIGUSR1))
		_, err := direct.State(f.Ctx, &taskapi.StateRequest{ID: "task"})
		f.Must(err)
	}
	f.Up()
	f.Must(f.Trigger("go"))
	assert.EqualValues(t, 12, f.Wait(task).Code)
}

func coreSchedulingCookie(hostPid int) (cookie uint64, err error) {
	_, _, errno := unix.Syscall6(unix.SYS_PRCTL, unix.PR_SCHED_CORE, unix.PR_SCHED_CORE_GET, uintptr(hostPid), 0, uintptr(unsafe.Pointer(&cookie)), 0)
	if errno != 0 {
		return 0, errno
	}
	return cookie, nil
}

func TestParityCoreScheduling(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{Env: []string{"SCHED_CORE=1"}})
	c := harness.Container{ID: "task", Steps: "await " + filepath.Base(f.Dir)}
	if _, err := coreSchedulingCookie(0); err != nil {
		// An isolation that was asked for and cannot be had is an error.
		assert.Regexp(t, "(?i)sched.core|core scheduling", refusal(f, c, cio.NullIO).Error())
		return
	}
	f.Run(c, nil)
	// prctl wants the pid on the host, where the node's name sets the command line apart.
	f.Eventually("the container has a cookie", func() bool {
		paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
		return slices.ContainsFunc(paths, func(path string) bool {
			if cmdline, _ := os.ReadFile(path); string(cmdline) != "/workload\x00await\x00"+filepath.Base(f.Dir)+"\x00" {
				return false
			}
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			cookie, _ := coreSchedulingCookie(pid)
			return cookie != 0
		})
	})
}

func TestParityInstalledAsTheRuncShim(t *testing.T) {
	t.Parallel()
	for name, install := range map[string]func(from, to string) error{"renamed": os.Rename, "linked": os.Symlink} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := harness.New(t, harness.Options{PrivateShim: true, Path: []string{}})
			f.Must(install(filepath.Join(f.BinDir(), version.ShimBinary), filepath.Join(f.BinDir(), "containerd-shim-runc-v2")))
			task := f.Run(harness.Container{ID: "task", Steps: "await go exit 42", Runtime: harness.StockRuntime, RuntimeOptions: &runcoptions.Options{}}, nil)
			f.Down(syscall.SIGKILL)
			f.Must(f.KillServer(f.Ctx))
			f.Must(f.Trigger("go"))
			f.Must(f.AwaitEnd(f.Ctx, int(task.Pid())))
			f.Up()
			assert.EqualValues(t, 42, f.Wait(task).Code)
			assert.True(t, f.Record("task").Authoritative())
		})
	}
}

// An operator who replaces the stock shim's file has its tasks to deal with.
func TestParityReplacingTheRuncShimUnderItsTasks(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{PrivateShim: true, Path: []string{}})
	installed := filepath.Join(f.BinDir(), "containerd-shim-runc-v2")
	f.Must(harness.Install(filepath.Join(harness.ToolsDir(), "containerd-shim-runc-v2"), installed))
	old := f.Run(harness.Container{ID: "old", Pod: "pod", Steps: "await go exit 1", Runtime: harness.StockRuntime}, nil)
	orphan := f.Run(harness.Container{ID: "orphan", Steps: "pause", Runtime: harness.StockRuntime}, nil)
	for _, id := range []string{"old", "orphan"} {
		// The stock shim leaves its socket behind when it is killed, or serves a group that is not named after a task.
		socket, err := f.ShimSocket(id)
		f.Must(err)
		t.Cleanup(func() { f.Must(os.RemoveAll(f.HostPath(socket))) })
	}
	f.Must(harness.Install(filepath.Join(f.BinDir(), version.ShimBinary), installed))

	member := f.Run(harness.Container{ID: "member", Pod: "pod", Steps: "exit 2", Runtime: harness.StockRuntime}, nil)
	assert.EqualValues(t, 2, f.Wait(member).Code)
	f.Delete(member)
	f.Must(f.Trigger("go"))
	assert.EqualValues(t, 1, f.Wait(old).Code)
	f.Delete(old)

	// containerd has the new binary clean up after an old shim that dies.
	f.Must(f.Signal(shimPidOf(f, "orphan"), syscall.SIGKILL))
	f.Must(f.AwaitEnd(f.Ctx, int(orphan.Pid())))
	f.AwaitEvent("/tasks/delete", "orphan", "")
}
