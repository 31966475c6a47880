package recovery

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// An orphan is a task that is ready to be put back.
type orphan struct {
	*state.Task
	// workDir is the task's directory under containerd's root.
	workDir string
}

// newOrphan names the files in which the keeper has left unread output as the task's streams.
// containerd's clients open and read a file just as they would a FIFO.
func newOrphan(known *state.Task, workDir string) orphan {
	t := known.AsRecovered()
	stream := func(name string) string {
		if !exists(filepath.Join(workDir, name)) {
			return ""
		}
		return filepath.Join(t.Bundle.Join("work"), name)
	}
	t.Init.Stdio = state.Stdio{Stdout: stream(wire.UnreadStdout), Stderr: stream(wire.UnreadStderr)}
	return orphan{t, workDir}
}

// writeBundle makes the bundle from which a starting containerd loads the task,
// or points the one that is left at the task's new keeper. It returns the socket
// of the old keeper, if there was one.
func (o orphan) writeBundle() (oldSocket string, _ error) {
	if exists(string(o.Bundle)) {
		defer disk.LockManifest(o.Bundle)()
		if old, err := disk.ReadManifest(o.Bundle); err == nil {
			oldSocket = old.KeeperSocket
		}
		// containerd 2 prefers the first file, and makes it again from the address. The second may be shared with the pod's other tasks.
		for _, name := range []string{"bootstrap.json", bundle.ShimFile} {
			if err := os.Remove(o.Bundle.Join(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return "", err
			}
		}
		return oldSocket, o.fill(o.Bundle)
	}
	// containerd passes over a hidden directory, so it never sees half a bundle.
	parent := filepath.Dir(string(o.Bundle))
	draft := filepath.Join(parent, "."+o.ID)
	if err := errors.Join(os.MkdirAll(parent, 0o711), os.Mkdir(draft, 0o700)); err != nil {
		return "", err
	}
	err := errors.Join(os.Symlink(o.workDir, filepath.Join(draft, "work")), o.fill(bundle.Dir(draft)))
	if err == nil {
		err = os.Rename(draft, string(o.Bundle))
	}
	if err != nil {
		_ = os.RemoveAll(draft)
	}
	return "", err
}

func (o orphan) fill(dir bundle.Dir) error {
	// Without this path containerd goes by the container's runtime name, which may be the runc shim's.
	shim, err := os.Executable()
	if err != nil {
		return err
	}
	if err := errors.Join(os.WriteFile(dir.Join(bundle.ShimFile), []byte(shim), 0o600), disk.WriteManifest(dir, o.Task)); err != nil {
		return err
	}
	return os.WriteFile(dir.Join("address"), []byte("unix://"+o.KeeperSocket), 0o600)
}

// finishRemovals removes, once, the hidden bundles below containerd's directory for them. containerd
// hides a bundle before it removes it. If it stops in between, it never looks at that again, and
// can remove no later bundle with the same ID. It does remove hidden work directories.
func (s *search) finishRemovals(bundles string) {
	once, _ := s.tidied.LoadOrStore(bundles, new(sync.Once))
	once.(*sync.Once).Do(func() {
		hidden, _ := fs.Glob(os.DirFS(bundles), "*/.*")
		for _, name := range hidden {
			if err := os.RemoveAll(filepath.Join(bundles, name)); err != nil {
				s.problem(err)
			}
		}
	})
}
