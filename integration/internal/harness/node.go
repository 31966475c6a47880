package harness

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	containerd "github.com/containerd/containerd/v2/client"

	"github.com/sandboxshim/sandboxshim/internal/version"
)

// Options describe a node. The zero value suits most tests.
type Options struct {
	// Containerd is the daemon's path. The default is the one in ToolsDir.
	Containerd string
	// NoContainerd boots the node but leaves StartContainerd and ImportImage to the caller.
	NoContainerd bool
	// CRI enables the CRI plugins, which Config can then configure.
	CRI bool
	// Config is appended to containerd's configuration, which has version 2.
	Config string
	// Lenient makes containerd wait for a shim as long as a test would.
	Lenient bool
	// Debug makes containerd and its shims log at debug level.
	Debug bool
	// Namespace is the client's default namespace, which gets the test image. The default is "test".
	Namespace string
	// Env is added to the environment of containerd and of commands.
	Env []string
	// Path follows BinDir and the shim's directory on PATH. If nil, it is ToolsDir and the system's directories.
	Path []string
	// ShimDir overrides the function of that name.
	ShimDir string
	// PrivateShim puts copies of the product in BinDir, for the test to replace or remove.
	PrivateShim bool
	// Settings is the content of the shim's settings file.
	Settings string
	// RuntimeWrapper is passed to WrapRuntime.
	RuntimeWrapper string
}

// A Node is a private machine with its own containerd.
type Node struct {
	// Dir holds all of the node's files, and is removed by Close.
	Dir string
	// Namespace is the Client's default namespace.
	Namespace string
	// Client reconnects by itself, so it and its handles stay valid across restarts.
	Client *containerd.Client
	// Events has what containerd published while it was up.
	Events *Events

	options Options

	initPid        int
	supervisor     *exec.Cmd
	supervisorLife io.Closer
	supervisorLog  bytes.Buffer
	bootMounts     map[int]bool
	rebooted       bool

	mu     sync.Mutex
	daemon *daemon
}

// StateDir is containerd's state directory, on the node's own /run.
const StateDir = "/run/containerd"

// Address is containerd's socket.
func (n *Node) Address() string { return filepath.Join(n.Dir, "run", "containerd.sock") }

// Root is containerd's root directory.
func (n *Node) Root() string { return filepath.Join(n.Dir, "root") }

// BinDir comes first on the node's PATH. It holds runc.
func (n *Node) BinDir() string { return filepath.Join(n.Dir, "bin") }

// SharedDir is mounted on /shared in containers.
func (n *Node) SharedDir() string { return filepath.Join(n.Dir, "shared") }

// FIFODir is a place for the FIFOs of cio.WithFIFODir, whose default the node cannot see.
func (n *Node) FIFODir() string { return filepath.Join(n.Dir, "fifo") }

// ConfigPath is containerd's configuration file. It may be rewritten between starts.
func (n *Node) ConfigPath() string { return filepath.Join(n.Dir, "containerd.toml") }

// SettingsPath is the shim's settings file.
func (n *Node) SettingsPath() string { return filepath.Join(n.Dir, "settings.toml") }

// LedgerDir is the ledger's default place.
func (n *Node) LedgerDir() string { return filepath.Join(n.Root(), version.RuntimeName) }

// ServerDir holds the server's socket, lock and log.
func (n *Node) ServerDir() string { return n.Address() + ".sandbox" }

// Bundle is the path, in the node, of a task's bundle in the default namespace.
func (n *Node) Bundle(id string) string {
	return filepath.Join(StateDir, "io.containerd.runtime.v2.task", n.Namespace, id)
}

// HostPath turns a path in the node into one that the caller can use, as long as it crosses no absolute symlink.
func (n *Node) HostPath(path string) string { return fmt.Sprintf("/proc/%d/root%s", n.initPid, path) }

// Start boots a node, starts containerd and imports the test image.
func Start(ctx context.Context, options Options) (_ *Node, err error) {
	options.Containerd = cmp.Or(options.Containerd, filepath.Join(ToolsDir(), "containerd"))
	options.ShimDir = cmp.Or(options.ShimDir, ShimDir())
	if err := checkPrerequisites(options.Containerd, helper("nodeinit"), Workload()); err != nil {
		return nil, err
	}
	// The name is short because socket paths are.
	dir, err := os.MkdirTemp("", "node")
	if err != nil {
		return nil, err
	}
	n := &Node{Dir: dir, Namespace: cmp.Or(options.Namespace, "test"), Events: &Events{}, options: options}
	defer func() {
		if err != nil {
			err = errors.Join(err, n.Close())
		}
	}()
	if err := n.populate(); err != nil {
		return nil, err
	}
	if err := n.boot(); err != nil {
		return nil, err
	}
	if n.Client, err = n.NewClient(); err != nil {
		return nil, err
	}
	if options.NoContainerd {
		return n, nil
	}
	if err := n.StartContainerd(ctx); err != nil {
		return nil, err
	}
	if err := n.ImportImage(ctx, n.Namespace); err != nil {
		return nil, err
	}
	return n, nil
}

func (n *Node) populate() error {
	for _, dir := range []string{n.BinDir(), n.SharedDir(), n.FIFODir(), n.failpointDir()} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	err := errors.Join(
		// Containers in user namespaces, and tests of other users, must be able to get in.
		os.Chmod(n.Dir, 0o755),
		os.Chmod(n.SharedDir(), 0o777),
		os.WriteFile(n.ConfigPath(), []byte(n.config()), 0o644),
		os.WriteFile(n.SettingsPath(), []byte(n.options.Settings), 0o644),
		n.WrapRuntime(n.options.RuntimeWrapper),
	)
	if n.options.PrivateShim {
		for _, name := range []string{version.ShimBinary, version.KeeperBinary, "sandboxctl"} {
			err = errors.Join(err, Install(filepath.Join(n.options.ShimDir, name), filepath.Join(n.BinDir(), name)))
		}
	}
	return err
}

// WrapRuntime makes every later call of runc run the shell commands first. They
// find the call's arguments in "$@", its verb (create, start, ...) in $verb, its
// last argument in $id, the real runtime in $runtime, and SharedDir in $shared.
// An empty script takes the wrapper away.
func (n *Node) WrapRuntime(script string) error {
	runtime, err := OCIRuntime()
	if err != nil {
		return err
	}
	if err := checkPrerequisites(runtime); err != nil {
		return err
	}
	target := filepath.Join(n.BinDir(), "runc")
	if script == "" {
		if err := os.Symlink(runtime, target+".new"); err != nil {
			return err
		}
		return os.Rename(target+".new", target)
	}
	return InstallScript(fmt.Sprintf(`runtime='%s' shared='%s' verb=
for id; do
	case $verb:$id in
	:create|:start|:exec|:kill|:delete|:pause|:resume|:update|:ps|:state|:features|:checkpoint|:restore) verb=$id ;;
	esac
done
%s
exec "$runtime" "$@"`, runtime, n.SharedDir(), script), target)
}

// Env is the environment of containerd and of commands.
func (n *Node) Env() []string {
	path := []string{n.BinDir()}
	if !n.options.PrivateShim {
		path = append(path, n.options.ShimDir)
	}
	if n.options.Path == nil {
		path = append(path, ToolsDir(), "/usr/sbin", "/usr/bin", "/sbin", "/bin")
	}
	return append([]string{
		"PATH=" + strings.Join(append(path, n.options.Path...), ":"),
		"HOME=" + n.Dir,
		"CONTAINERD_ADDRESS=" + n.Address(),
		"CONTAINERD_NAMESPACE=" + n.Namespace,
		"SANDBOX_SHIM_CONFIG=" + n.SettingsPath(),
		"SANDBOX_FAILPOINTS=" + n.failpointDir(),
		// By default a program built with -race sleeps for a second when it exits.
		"GORACE=atexit_sleep_ms=0 log_path=" + n.raceLog(),
	}, n.options.Env...)
}

func (n *Node) boot(bootIDFile ...string) error {
	if err := os.Mkdir(filepath.Dir(n.Address()), 0o755); err != nil {
		return err
	}
	cmd := exec.Command(helper("nodeinit"), append([]string{"supervise"}, bootIDFile...)...)
	cmd.Stderr = &n.supervisorLog
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	life, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	n.supervisor, n.supervisorLife = cmd, life
	if _, err := fmt.Fscanln(out, &n.initPid); err != nil {
		return errors.Join(errors.New("the node did not boot"), n.powerOff())
	}
	n.bootMounts = map[int]bool{}
	mounts, err := n.Mounts()
	for _, m := range mounts {
		n.bootMounts[m.ID] = true
	}
	return err
}

func (n *Node) powerOff() error {
	if n.supervisor == nil {
		return nil
	}
	_ = n.supervisorLife.Close()
	err := n.supervisor.Wait()
	n.supervisor = nil
	if d := n.takeDaemon(); d != nil {
		d.wait()
	}
	if err != nil {
		return fmt.Errorf("%w: %s", err, n.supervisorLog.String())
	}
	return nil
}

// Reboot kills every process at once, and boots again with an empty /run and a
// new boot ID. Files on disk stay, flushed or not. It does not start containerd.
func (n *Node) Reboot() error {
	if err := n.powerOff(); err != nil {
		return err
	}
	var id [16]byte
	_, _ = rand.Read(id[:])
	bootIDFile := filepath.Join(n.Dir, "boot_id")
	if err := errors.Join(
		os.WriteFile(bootIDFile, fmt.Appendf(nil, "%x-%x-%x-%x-%x\n", id[:4], id[4:6], id[6:8], id[8:10], id[10:]), 0o644),
		os.RemoveAll(filepath.Dir(n.Address())),
	); err != nil {
		return err
	}
	n.rebooted = true
	return n.boot(bootIDFile)
}

// Close kills all that runs in the node, and removes its cgroups and files.
func (n *Node) Close() error {
	if n.Client != nil {
		_ = n.Client.Close()
	}
	return errors.Join(n.powerOff(), os.RemoveAll(n.Dir))
}
