package installer

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// admit fails for a planned install that could be made only in part, or that must wait for the node's turn.
func (n *node) admit(programs, units []file, config configChange) error {
	changesNode := config.needsRestart()
	for _, part := range []struct {
		files  []file
		remedy string
	}{
		{programs, "give another --bin-dir, which is the chart's containerd.binDir, such as /opt/containerd/bin"},
		{n.newSettings, "give no settings"},
		{units, "give --recover=false, which is the chart's recover"},
		{config.files, `have containerd read a writable copy, or import "DIR/*.toml" from a writable directory`},
	} {
		differing, err := changes(part.files)
		if err != nil {
			return err
		}
		for _, c := range differing {
			if isReadOnly(filepath.Dir(c.to.path)) {
				return fmt.Errorf("%s is on a read-only file system: %s", c.to.path, part.remedy)
			}
			changesNode = true
		}
	}
	if n.OutOfTurn && changesNode && !n.isRepair(slices.Concat(programs, n.newSettings), config.served) {
		return ErrNeedsTurn
	}
	return nil
}

// isRepair reports whether a boot or a tool has undone an install like this one. The pods of the handler are failing then.
// Files may be missing, but one that must be replaced shows another release or other settings.
func (n *node) isRepair(files []file, served discovery.Handlers) bool {
	installed, _ := discovery.ReadInstallation(n.root) // Without a record that can be read, the node waits for its turn.
	differing, err := changes(files)
	return err == nil && installed != nil && roleIn(served) == absent && installed.Shim == n.shimPath() && installed.Default == n.Default &&
		!slices.ContainsFunc(differing, func(c fileChange) bool { return !c.from.isAbsent() })
}

// isReadOnly goes by the nearest parent of a directory that does not exist yet.
func isReadOnly(dir string) bool {
	err := unix.Access(dir, unix.W_OK)
	if errors.Is(err, fs.ErrNotExist) && filepath.Dir(dir) != dir {
		return isReadOnly(filepath.Dir(dir))
	}
	return errors.Is(err, unix.EROFS)
}
