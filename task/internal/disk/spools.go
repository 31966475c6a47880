package disk

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

var spoolSweep sync.Once

// removeStaleSpools removes the output of tasks that a reboot has taken, once for each worker and in the
// background. containerd may keep their work directories until its next restart. t shows where the bundles are.
func removeStaleSpools(t *state.Task) {
	if t.ContainerdRoot == "" || !t.Bundle.MadeByContainerd() {
		return
	}
	workDirs, bundles := filepath.Join(t.ContainerdRoot, bundle.TaskPlugin), filepath.Dir(filepath.Dir(string(t.Bundle)))
	go spoolSweep.Do(func() {
		for _, name := range []string{"spool-*", wire.UnreadStdout, wire.UnreadStderr} {
			paths, _ := fs.Glob(os.DirFS(workDirs), "*/*/"+name)
			for _, path := range paths {
				if _, err := os.Lstat(filepath.Join(bundles, filepath.Dir(path))); errors.Is(err, fs.ErrNotExist) {
					_ = os.Remove(filepath.Join(workDirs, path))
				}
			}
		}
	})
}

// Truncate empties those files of the task's that somebody is reading, who then comes to their
// end. It leaves the others for the next reader, and reports whether it has emptied any.
type Truncate struct{ Paths []string }

func (op Truncate) run(w *work) (emptied bool, err error) {
	for _, path := range op.Paths {
		if !replaced(w.Task) && mayBeOpen(path) {
			emptied, err = true, errors.Join(err, os.Truncate(path, 0))
		}
	}
	return emptied, err
}

// mayBeOpen asks for a write lease, which the kernel grants only on a file that nobody else has open.
func mayBeOpen(path string) bool {
	f, err := os.Open(path)
	if err == nil {
		defer f.Close()
		_, err = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	}
	return err != nil
}
