package installer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

const product = "containerd-shim-sandbox"

// shimPath is the handler's runtime_path.
func (n *node) shimPath() string { return filepath.Join(n.BinDir, version.ShimBinary) }

// programDir is where the programs really are.
//
// The kill-all scripts of k3s and RKE2 find shims by DATA/data/*/bin/containerd-shim
// in a command line, at the start of a word. RKE2 prunes that directory itself,
// so the programs get a path elsewhere that ends in the same way.
func (n *node) programDir() string {
	if !n.Rancher {
		return n.BinDir
	}
	return filepath.Join(n.rancherProgramTree(), strings.TrimSuffix(n.containerd.ConfigPath, discovery.RancherConfig), "data/sandbox/bin")
}

func (n *node) rancherProgramTree() string { return filepath.Join(n.BinDir, "../libexec", product+"@") }

// programs lists the keeper first, so that a new shim never lacks it.
func (n *node) programs() (files []file, _ error) {
	for _, name := range []string{version.KeeperBinary, version.ShimBinary, "sandboxctl"} {
		content, err := os.ReadFile(filepath.Join(n.Release, "bin", name))
		if err != nil {
			return nil, err
		}
		path := filepath.Join(n.programDir(), name)
		files = append(files, file{path: path, content: string(content), mode: programMode})
		if n.Rancher {
			files = append(files, file{path: filepath.Join(n.BinDir, name), link: path})
		}
	}
	return files, nil
}

// installPrograms returns the programs that it has replaced. New ones stay whatever happens, since pods may come to need them.
func (n *node) installPrograms(ctx context.Context, programs []file) (replaced []file, _ error) {
	for _, name := range []string{version.KeeperBinary, version.ShimBinary} {
		if _, err := run(ctx, filepath.Join(n.Release, "bin", name), "-version"); err != nil {
			return nil, fmt.Errorf("this release does not run on the node: %w", err)
		}
	}
	undo, err := apply(programs)
	if err != nil {
		return nil, err
	}
	if err := n.upgradeServer(ctx); err != nil {
		// New pods would get the programs that the server has refused.
		_, undoErr := apply(undo)
		return nil, errors.Join(err, undoErr)
	}
	return slices.DeleteFunc(undo, file.isAbsent), nil
}

// upgradeServer hands running pods over to the installed shim, unless that serves them already.
func (n *node) upgradeServer(ctx context.Context) error {
	status, err := n.status(ctx)
	if err != nil || status.Server == nil {
		return err
	}
	installed := n.shimPath()
	if sameFile(installed, proc.Path(status.Server.Pid, "exe")) {
		return nil
	}
	if !sameFile(installed, status.Server.Executable) {
		return fmt.Errorf("running pods have the shim from %s: install into that directory, or replace them first", status.Server.Executable)
	}
	report, err := n.sandboxctl(ctx, "upgrade")
	if err == nil {
		log.Print(report)
	}
	return err
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

func (n *node) removePrograms(programs []file) error {
	_, err := apply(without(programs))
	if err == nil && n.Rancher {
		err = os.RemoveAll(n.rancherProgramTree())
	}
	return err
}

// sandboxctl runs the release's own, which is there before an install and after a removal too.
func (n *node) sandboxctl(ctx context.Context, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, filepath.Join(n.Release, "bin/sandboxctl"), append([]string{"--address", n.Address}, args...)...)
	// doctor goes by its own PATH where it cannot read containerd's.
	cmd.Env = append(os.Environ(), "PATH="+n.BinDir+":"+os.Getenv("PATH"))
	return output(cmd)
}

type shimStatus struct {
	Server  *control.Server
	Keepers []control.Keeper
}

func (n *node) status(ctx context.Context) (status shimStatus, _ error) {
	text, err := n.sandboxctl(ctx, "status", "--json")
	if err == nil {
		err = json.Unmarshal([]byte(text), &status)
	}
	return status, err
}
