package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/testnode"
	"github.com/sandboxshim/sandboxshim/shimtest"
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

// A Node is a node of package shimtest, with the means to watch the shim and to bring about faults.
type Node struct {
	*shimtest.Node
	testnode.Files
	// Events has what containerd published while it was up.
	Events *Events

	options    Options
	bootMounts map[int]bool
	rebooted   bool
	// stopRecording is set while containerd runs.
	stopRecording atomic.Pointer[func()]
}

// StateDir is containerd's state directory, on the node's own /run.
const StateDir = testnode.StateDir

// BinDir comes first on the node's PATH. It holds runc.
func (n *Node) BinDir() string { return filepath.Join(n.Dir, "bin") }

// LedgerDir is the ledger's default place.
func (n *Node) LedgerDir() string { return filepath.Join(n.Root(), version.RuntimeName) }

// ServerDir holds the server's socket, lock and log.
func (n *Node) ServerDir() string { return n.Address() + ".sandbox" }

// Bundle is the path, in the node, of a task's bundle in the default namespace.
func (n *Node) Bundle(id string) string {
	return filepath.Join(StateDir, "io.containerd.runtime.v2.task", n.Namespace, id)
}

// Start boots a node, starts containerd and imports the test image.
func Start(ctx context.Context, options Options) (_ *Node, err error) {
	options.Containerd = cmp.Or(options.Containerd, filepath.Join(ToolsDir(), "containerd"))
	options.ShimDir = cmp.Or(options.ShimDir, ShimDir())
	if err := checkPrerequisites(options.Containerd, helper("nodeinit"), Workload()); err != nil {
		return nil, err
	}
	node, err := shimtest.Boot(ctx, shimtest.Options{
		Namespace: options.Namespace,
		CRI:       options.CRI,
		Config:    timeouts(options.Lenient) + options.Config,
		Settings:  options.Settings,
		Helpers:   helperDir(),
	})
	if err != nil {
		return nil, err
	}
	n := &Node{Node: node, Files: testnode.Files(node.Dir), Events: &Events{}, options: options}
	defer func() {
		if err != nil {
			err = errors.Join(err, n.Close())
		}
	}()
	n.SetContainerd(options.Containerd)
	if options.Debug {
		n.Containerd = append(n.Containerd, "--log-level", "debug")
	}
	n.Environ = slices.Concat(n.Environ, []string{
		"SANDBOX_FAILPOINTS=" + n.failpointDir(),
		// By default a program built with -race sleeps for a second when it exits.
		"GORACE=atexit_sleep_ms=0 log_path=" + n.raceLog(),
	}, options.Env)
	n.SetPath(options.Path...)
	if err := errors.Join(n.populate(), n.noteBootMounts()); err != nil {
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
	err := errors.Join(os.Mkdir(n.BinDir(), 0o755), os.Mkdir(n.failpointDir(), 0o755), n.WrapRuntime(n.options.RuntimeWrapper))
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

// SetPath replaces Options.Path for later starts of containerd, and for later commands.
func (n *Node) SetPath(dirs ...string) {
	path := []string{n.BinDir()}
	if !n.options.PrivateShim {
		path = append(path, n.options.ShimDir)
	}
	if dirs == nil {
		dirs = []string{ToolsDir(), "/usr/sbin", "/usr/bin", "/sbin", "/bin"}
	}
	// Of two values of a variable, the later one counts.
	n.Environ = append(n.Environ, "PATH="+strings.Join(append(path, dirs...), ":"))
}

func (n *Node) noteBootMounts() error {
	n.bootMounts = map[int]bool{}
	mounts, err := n.Mounts()
	for _, m := range mounts {
		n.bootMounts[m.ID] = true
	}
	return err
}

// Reboot is shimtest's, and keeps the record of events and the leak check right.
func (n *Node) Reboot() error {
	if stop := n.stopRecording.Swap(nil); stop != nil {
		defer (*stop)()
	}
	if err := n.Node.Reboot(); err != nil {
		return err
	}
	n.rebooted = true
	return n.noteBootMounts()
}
