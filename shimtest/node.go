package shimtest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"

	containerd "github.com/containerd/containerd/v2/client"

	"github.com/sandboxshim/sandboxshim/internal/testnode"
)

// A Node is a private machine with its own containerd.
type Node struct {
	// Dir holds all of the node's files. It has the same path inside the node and outside.
	Dir string
	// Namespace is the Client's default namespace.
	Namespace string
	// Client reconnects by itself, so it and its tasks stay valid across restarts.
	Client *containerd.Client
	// Containerd is the daemon's command line. Change its first word between two starts to test an upgrade.
	Containerd []string
	// Environ is the environment of later starts of containerd, and of later commands.
	Environ []string

	files   testnode.Files
	helpers string
	daemon  atomic.Pointer[daemon]

	// The supervisor stays outside the node, and destroys it when supervisorLife closes.
	supervisor     *exec.Cmd
	supervisorLife io.Closer
	supervisorLog  bytes.Buffer
	initPid        int
}

// Address is containerd's socket, for a client inside the node or outside.
func (n *Node) Address() string { return filepath.Join(n.Dir, "run", "containerd.sock") }

// Root is containerd's root directory, as ledger.OpenRoot takes it.
func (n *Node) Root() string { return filepath.Join(n.Dir, "root") }

// FIFODir is for cio.WithFIFODir. A client outside the node must use it, since the node cannot see the default.
func (n *Node) FIFODir() string { return filepath.Join(n.Dir, "fifo") }

// HostPath turns a path in the node into one that the test can use, as long as it crosses no absolute symlink.
func (n *Node) HostPath(path string) string { return fmt.Sprintf("/proc/%d/root%s", n.initPid, path) }

// Boot returns a node in which nothing runs yet, for a program that is no test or has
// something to prepare first. It leaves StartContainerd, ImportImage and Close to the caller.
func Boot(ctx context.Context, options Options) (*Node, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New(`running containers needs root: use sudo env "PATH=$PATH"`)
	}
	// The name is short because socket paths are.
	dir, err := os.MkdirTemp("", "node")
	if err != nil {
		return nil, err
	}
	n := &Node{Dir: dir, Namespace: cmp.Or(options.Namespace, "test"), files: testnode.Files(dir)}
	if err := n.setUp(ctx, options); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (n *Node) setUp(ctx context.Context, options Options) error {
	path, err := options.searchPath()
	if err != nil {
		return err
	}
	n.Containerd = []string{"containerd", "--config", n.files.ConfigPath()}
	n.Environ = []string{
		"PATH=" + strings.Join(path, ":"),
		"HOME=" + n.Dir,
		"CONTAINERD_ADDRESS=" + n.Address(),
		"CONTAINERD_NAMESPACE=" + n.Namespace,
		"SANDBOX_SHIM_CONFIG=" + n.files.SettingsPath(),
	}
	if err := errors.Join(
		os.Mkdir(n.files.SharedDir(), 0o755),
		os.Mkdir(n.FIFODir(), 0o755),
		// Containers in user namespaces, and clients that are other users, must be able to get in.
		os.Chmod(n.Dir, 0o755),
		os.Chmod(n.files.SharedDir(), 0o777),
		os.WriteFile(n.files.ConfigPath(), []byte(n.config(options)), 0o644),
		os.WriteFile(n.files.SettingsPath(), []byte(options.Settings), 0o644),
	); err != nil {
		return err
	}
	if n.helpers, err = filepath.Abs(cmp.Or(options.Helpers, filepath.Join(n.Dir, "helpers"))); err != nil {
		return err
	}
	if options.Helpers == "" {
		if err := buildHelpers(ctx, n.helpers); err != nil {
			return err
		}
	}
	conn, err := testnode.Dial(n.Address(), n.Namespace)
	if err != nil {
		return err
	}
	if n.Client, err = containerd.NewWithConn(conn, containerd.WithDefaultNamespace(n.Namespace)); err != nil {
		return err
	}
	return n.powerOn()
}

func (n *Node) powerOn(bootIDFile ...string) error {
	if err := os.Mkdir(filepath.Dir(n.Address()), 0o755); err != nil {
		return err
	}
	cmd := exec.Command(n.helper("nodeinit"), append([]string{"supervise"}, bootIDFile...)...)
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
	return nil
}

func (n *Node) powerOff() error {
	if n.supervisor == nil {
		return nil
	}
	_ = n.supervisorLife.Close()
	err := n.supervisor.Wait()
	n.supervisor = nil
	if d := n.daemon.Swap(nil); d != nil {
		<-d.exited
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
	// The kernel gives a new one at every read.
	id, err := os.ReadFile("/proc/sys/kernel/random/uuid")
	if err != nil {
		return err
	}
	bootIDFile := filepath.Join(n.Dir, "boot_id")
	if err := errors.Join(os.WriteFile(bootIDFile, id, 0o644), os.RemoveAll(filepath.Dir(n.Address()))); err != nil {
		return err
	}
	return n.powerOn(bootIDFile)
}

// Close kills all that runs in the node, and removes its cgroups and files.
func (n *Node) Close() error {
	if n.Client != nil {
		_ = n.Client.Close()
	}
	return errors.Join(n.powerOff(), os.RemoveAll(n.Dir))
}
