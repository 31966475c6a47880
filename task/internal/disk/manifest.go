package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// The manifest is a copy of a task's state in its bundle, for cleaning up when
// the keeper is gone. It is written before Create makes anything, when init's
// pid is known, and when the task is deleted. It needs no flush, since bundles
// end with the boot.
const manifestName = "task.json"

var errDisowned = errors.New("containerd has given up the task's bundle")

// ReadManifest reads the manifest of a bundle.
func ReadManifest(dir bundle.Dir) (*state.Task, error) { return readManifest[state.Task](dir) }

func readManifest[T state.Task | state.Owner](dir bundle.Dir) (*T, error) {
	path := dir.Private(manifestName)
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	t, err := state.Decode[T](content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

// SaveManifest writes the task's manifest.
type SaveManifest struct{}

func (SaveManifest) run(w *work) (Done, error) {
	if w.Salvaged {
		defer LockManifest(w.Bundle)()
	}
	first := w.Init.Status == state.Mounting
	if !first && Disowned(w.Task) {
		return Done{}, errDisowned
	}
	// A client other than containerd may use a bundle again. A new task may then
	// find the last run's manifest, so it goes by the directory's identity alone.
	if first && w.BundleID != "" && bundle.IDOf(string(w.Bundle)) != w.BundleID {
		return Done{}, errDisowned
	}
	err := WriteManifest(w.Bundle, w.Task)
	if first {
		keepFIFOs(w.Task)
	}
	return Done{}, err
}

// LockManifest keeps a salvage, which may end at any time, from writing over the manifest of a task that is being recovered.
func LockManifest(dir bundle.Dir) (unlock func()) { return lockDir(dir.Private("")) }

// WriteManifest writes a task's manifest to a bundle.
func WriteManifest(dir bundle.Dir, t *state.Task) error {
	if err := replaceFile(dir.Private(manifestName), state.Encode(t)); err != nil {
		return fmt.Errorf("save the task's state: %w", err)
	}
	return nil
}

func replaceFile(path string, content []byte) error {
	_ = os.Mkdir(filepath.Dir(path), 0o700) // the write tells if that mattered
	f, err := os.CreateTemp(filepath.Dir(path), ".new")
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
	}
	return err
}

// Disowned reports whether containerd has given the task up without asking its
// keeper: it has run the shim's delete command, or removed or reused the bundle.
// It is also true for an earlier keeper of a task that has been recovered.
func Disowned(t *state.Task) bool {
	if m, err := readManifest[state.Owner](t.Bundle); err == nil {
		return m.RunID != t.RunID || m.Salvaged || m.Recovery != "" && m.Keeper != t.Keeper
	}
	return replaced(t)
}

// replaced reports whether the bundle is gone, or is another run's.
func replaced(t *state.Task) bool {
	if m, err := readManifest[state.Owner](t.Bundle); err == nil {
		return m.RunID != t.RunID
	}
	switch {
	case t.IsRecovered():
		return true // Its bundle is made with the manifest in it.
	case t.BundleID != "":
		return bundle.IDOf(string(t.Bundle)) != t.BundleID
	case !t.SpecTime.IsZero():
		spec, err := os.Stat(t.Bundle.Join("config.json"))
		return err != nil || !spec.ModTime().Equal(t.SpecTime)
	}
	_, err := os.Stat(t.Bundle.Private(""))
	return os.IsNotExist(err)
}
