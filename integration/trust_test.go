package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	upstream "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// stranger is the user and group ID of somebody who is not containerd's user.
const stranger = 65534

func asStranger(f *harness.Fixture, args ...string) *harness.Cmd {
	return f.Command(f.Ctx, "chroot", append([]string{fmt.Sprintf("--userspec=%d:%[1]d", stranger), "/"}, args...)...)
}

func TestDoctorRunsNothingOfAnotherUsersContainerd(t *testing.T) {
	f := parallelNode(t, harness.Options{NoContainerd: true, PrivateShim: true})
	home := filepath.Join(f.Dir, "home")
	inHome := func(name string) string { return filepath.Join(home, name) }
	f.Must(os.Mkdir(home, 0o755))
	f.Must(os.Chown(home, stranger, stranger))
	f.Must(harness.Install(filepath.Join(harness.ToolsDir(), "containerd"), inHome("containerd")))
	for _, name := range []string{version.ShimBinary, version.KeeperBinary, "runc"} {
		f.Must(harness.InstallScript(fmt.Sprintf("echo >>%s/ran; echo Version: 1", f.SharedDir()), inHome(name)))
	}
	// The settings that the user names are a file that only root may read.
	secret := filepath.Join(f.Dir, "secret")
	f.Must(os.WriteFile(secret, []byte("for root's eyes"), 0o600))
	f.Must(os.WriteFile(inHome("config.toml"), fmt.Appendf(nil, `version = 2
root = "%[1]s/root"
state = "%[1]s/state"
imports = []
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.nri.v1.nri", "io.containerd.internal.v1.opt"]
grpc = {address = "%[1]s/sock", uid = %[2]d, gid = %[2]d}
ttrpc = {address = "%[1]s/ttrpc", uid = %[2]d, gid = %[2]d}
`, home, stranger), 0o644))

	var log harness.Buffer
	daemon := asStranger(f, "env", "PATH="+home, "SANDBOX_SHIM_CONFIG="+secret, inHome("containerd"), "--config", inHome("config.toml"))
	daemon.Stderr = &log
	f.Must(daemon.Start())
	defer func() {
		f.Must(daemon.Process.Kill())
		_ = daemon.Wait()
		if t.Failed() {
			t.Log(&log)
		}
	}()
	awaitOutput(f, &log, "successfully booted")

	report, _ := failingCtl(f, "--address", inHome("sock"), "doctor")
	assert.Regexp(t, fmt.Sprintf("(?m)^FAULT +containerd .* belongs to user %d.*\n +remedy: run sandboxctl as the user", stranger), report)
	assert.NotContains(t, report, "for root's eyes")
	require.Zero(t, f.Marks("ran"), report)

	// The remedy works. The keeper's script does not state a version, and the settings cannot be read.
	own, _ := asStranger(f, "sandboxctl", "--address", inHome("sock"), "doctor").CombinedOutput()
	assert.Equal(t, 3, f.Marks("ran"), "%s", own)
}

func TestServerDirectoryThatIsNotOursIsNotUsed(t *testing.T) {
	t.Parallel()
	for cause, plant := range map[string]func(path, elsewhere string) error{
		"is a symbolic link": func(path, elsewhere string) error { return os.Symlink(elsewhere, path) },
		"belongs to user 65534": func(path, _ string) error {
			if err := os.Mkdir(path, 0o777); err != nil {
				return err
			}
			return os.Chown(path, stranger, stranger)
		},
	} {
		t.Run(cause, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			f.Must(plant(f.ServerDir(), f.SharedDir()))
			cause := f.ServerDir() + " " + cause
			assert.ErrorContains(t, refusal(f, harness.Container{ID: "refused", Steps: "exit 0"}, cio.NullIO), cause)
			for _, command := range []string{"status", "upgrade", "doctor"} {
				stdout, stderr := failingCtl(f, command)
				assert.Contains(t, stdout+stderr, cause, command)
			}
			made, err := os.ReadDir(f.ServerDir())
			f.Must(err)
			assert.Empty(t, made)

			f.Must(os.Remove(f.ServerDir()))
			requireHealthy(f, "next")
		})
	}
}

func TestServerDirectoryThatWasOpenedToAllIsRepaired(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "steady", Steps: "await go exit 42"}, nil)
	dir := serverDirectory(f)
	victim := filepath.Join(f.SharedDir(), "victim")
	suspend(f, serverPid(f))
	f.Output("chmod", "-R", "a+rwX", f.ServerDir())
	f.Must(asStranger(f, "ln", "-sf", victim, filepath.Join(dir, "log")).Run())

	crashServer(f)
	assert.NoFileExists(t, victim)
	for _, path := range []string{f.ServerDir(), dir} {
		assert.Equal(t, os.FileMode(0o700), stat(f, path).Mode().Perm(), path)
	}
	endNow(f, "go")
	requireExit(f, task, 42)
}

func TestKeeperSocketsOfOtherUsersAreNotUsed(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	requireHealthy(f, "first")
	const sockets = harness.StateDir + "/s"
	refused := func(id string) error { return refusal(f, harness.Container{ID: id, Steps: "exit 0"}, cio.NullIO) }

	f.Must(os.Chown(f.HostPath(sockets), stranger, stranger))
	assert.ErrorContains(t, refused("owned"), sockets+", belongs to user 65534")
	f.Must(os.Chown(f.HostPath(sockets), 0, 0))
	f.Must(os.Chmod(f.HostPath(sockets), 0o777))
	assert.ErrorContains(t, refused("open"), "every user may replace the shim sockets in "+sockets)

	// A directory like /tmp will do, but another user may have taken a pod's name there.
	f.Must(os.Chmod(f.HostPath(sockets), os.ModeSticky|0o777))
	requireHealthy(f, "sticky")
	address, err := upstream.CreateSocketAddress(f.Ctx, sockets, f.Address(), "taken", false)
	f.Must(err)
	taken := strings.TrimPrefix(address, "unix://")
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	f.Must(err)
	defer unix.Close(fd)
	f.Must(f.Do(func() error {
		if err := unix.Bind(fd, &unix.SockaddrUnix{Name: taken}); err != nil {
			return err
		}
		// The bare system call changes only this thread, which is discarded.
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, stranger, stranger, stranger); errno != 0 {
			return errno
		}
		return unix.Listen(fd, 16)
	}))
	assert.ErrorContains(t, refused("taken"), "the peer is user 65534")
	f.Must(os.Remove(f.HostPath(taken)))
}

func TestPackageDoesNotUpgradeOnAContainersWord(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	usrBin := filepath.Join(f.Dir, "usr-bin")
	installed := filepath.Join(usrBin, version.ShimBinary)
	f.Must(os.Mkdir(usrBin, 0o755))
	f.Must(os.Symlink(harness.Workload(), installed))
	forged := filepath.Join(f.Dir, "forged.sock")
	task := f.Run(harness.Container{ID: "impostor", Spec: []oci.SpecOpts{
		oci.WithMounts([]specs.Mount{{Type: "bind", Source: harness.Workload(), Destination: installed, Options: []string{"bind", "ro"}}}),
		oci.WithProcessArgs(installed, "mark", "posing", "pause", "-address", forged, "serve"),
	}}, nil)
	f.AwaitMark("posing")

	script, err := os.ReadFile("../packaging/postinstall.sh")
	f.Must(err)
	postinstall := func() string {
		return f.Output("sh", "-c", "exec 2>&1\n"+strings.ReplaceAll(string(script), "/usr/bin", usrBin))
	}
	assert.Empty(t, postinstall())

	// The same command line counts if root runs it outside a container.
	outside := f.Command(f.Ctx, installed, "mark", "outside", "pause", "-address", forged, "serve")
	outside.Env = append(outside.Env, "WORKLOAD_SHARED="+f.SharedDir())
	f.Must(outside.Start())
	defer func() { _, _ = outside.Process.Kill(), outside.Wait() }()
	f.AwaitMark("outside")
	assert.Contains(t, postinstall(), forged)
	f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
	requireExit(f, task, 137)
}
