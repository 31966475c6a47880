package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// defaultAddress is that of dockerd's own containerd, on a machine that has had no other.
func defaultAddress() string {
	if dockers := (discovery.DockerConfig{}).OwnAddress(); exists(dockers) && !exists(defaults.DefaultAddress) && !exists(defaults.DefaultRootDir) {
		return dockers
	}
	return defaults.DefaultAddress
}

// address is the path of containerd's socket. Like ctr, it takes an empty variable for an unset one.
func address(cmd *cli.Command) string {
	path := strings.TrimPrefix(cmp.Or(cmd.String("address"), defaultAddress()), "unix://")
	if absolute, err := filepath.Abs(path); err == nil {
		return absolute
	}
	return path
}

func namespace(cmd *cli.Command) string { return cmp.Or(cmd.String("namespace"), namespaces.Default) }

// findRoot returns containerd's root: the one given, or else the one that it reveals.
func findRoot(ctx context.Context, cmd *cli.Command) (string, error) {
	if root := cmd.String("root"); root != "" {
		return root, nil
	}
	root, err := askRoot(ctx, address(cmd))
	switch {
	case err == nil || errors.Is(err, fs.ErrPermission):
		return root, err
	case address(cmd) == defaults.DefaultAddress:
		warn(cmd, fmt.Sprintf("%v; assuming that its root is %s", err, defaults.DefaultRootDir))
		return defaults.DefaultRootDir, nil
	default:
		// The default root would be another daemon's.
		return "", fmt.Errorf("%w; give its root directory with --root", err)
	}
}

func askRoot(ctx context.Context, socket string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, discovery.AnswerTimeout)
	defer cancel()
	running, err := discovery.Connect(ctx, socket)
	if err != nil {
		return "", err
	}
	defer running.Close()
	return running.Root(ctx)
}

// lookBehindProxy replaces the address by containerd's own, if it is the proxy's or another alias. Servers
// are found only by that one. The daemon's root leads to its tasks, and their keepers know the address.
func lookBehindProxy(ctx context.Context, cmd *cli.Command) error {
	node := newCensus(address(cmd), nil)
	if dirs, _ := rendezvous.All(address(cmd)); len(dirs) > 0 || len(node.keepers) == 0 {
		return nil
	}
	if _, err := daemon.Probe(ctx, address(cmd)); err != nil {
		return nil //nolint:nilerr // Nothing listens, so it is no proxy.
	}
	root, err := findRoot(ctx, cmd)
	if err != nil {
		return fmt.Errorf("find the server behind %s: %w", address(cmd), err)
	}
	history, err := ledger.OpenRoot(root)
	if err != nil {
		return err
	}
	usage, err := history.Usage()
	runs, _ := node.unservedRuns(usage.Dirs) // One readable record is enough.
	for _, run := range runs {
		if keeper := node.keeperOf(run); keeper.address != "" {
			return cmd.Set("address", keeper.address)
		}
	}
	return err
}
