package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/task/internal/callers"
)

// Inspect looks for what a run of the OCI runtime needs.
type Inspect struct{}

// Inspection is what Inspect has found.
type Inspection struct {
	// Runtime is where the task's runtime is now, and WorkDir a place for its large files.
	Runtime, WorkDir string
	Disowned         bool
}

func (Inspect) run(w *work) (Inspection, error) {
	found := Inspection{w.runtimePath(), w.Bundle.Work(), Disowned(w.Task)}
	// The keeper and the runtime are about to write to the shim's directory, which somebody may have removed.
	if _, err := os.Stat(w.Bundle.Private(manifestName)); os.IsNotExist(err) && !found.Disowned {
		_ = WriteManifest(w.Bundle, w.Task) // On a full disk the container can still be stopped.
	}
	return found, nil
}

// BundleIsGone finds out whether containerd has removed or reused the bundle. It ignores a salvage,
// which the delete command does if Delete could not save the manifest in time.
type BundleIsGone struct{}

func (BundleIsGone) run(w *work) (bool, error) { return replaced(w.Task), nil }

// ViewDockerd finds out how far dockerd has got with a task of its own.
type ViewDockerd struct{}

func (ViewDockerd) run(w *work) (callers.DockerdView, error) {
	return callers.ViewOfDockerd(w.Task), nil
}

// WriteFile writes a file in the bundle for the runtime to read, after an Inspect.
type WriteFile struct {
	Path string
	Data []byte
}

// The file is renamed into place, since a runtime that an earlier server started may be reading it.
func (op WriteFile) run(w *work) (Done, error) {
	if found, _ := (Inspect{}).run(w); found.Disowned {
		return Done{}, errDisowned
	}
	return Done{}, replaceFile(op.Path, op.Data)
}

// CopyFile copies a small file into the bundle.
type CopyFile struct{ From, To string }

func (op CopyFile) run(w *work) (Done, error) {
	data, err := os.ReadFile(op.From)
	if err == nil {
		_, err = WriteFile{op.To, data}.run(w)
	}
	return Done{}, err
}

// Remove removes paths of the task's, with all that is in them.
type Remove struct{ Paths []string }

func (op Remove) run(w *work) (_ Done, err error) {
	if !replaced(w.Task) {
		for _, path := range op.Paths {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	return Done{}, err
}

// MakeFIFOs makes FIFOs in the bundle, after an Inspect.
type MakeFIFOs struct{ Paths []string }

func (op MakeFIFOs) run(w *work) (Done, error) {
	if found, _ := (Inspect{}).run(w); found.Disowned {
		return Done{}, errDisowned
	}
	for _, path := range op.Paths {
		if err := unix.Mkfifo(path, 0o600); err != nil && !os.IsExist(err) {
			return Done{}, &os.PathError{Op: "mkfifo", Path: path, Err: err}
		}
	}
	return Done{}, nil
}

// CreateLog makes a log file and its directory, unless the file exists.
type CreateLog struct{ Path string }

func (op CreateLog) run(*work) (Done, error) {
	if _, err := os.Stat(op.Path); err == nil {
		return Done{}, nil
	}
	if err := os.MkdirAll(filepath.Dir(op.Path), 0o755); err != nil {
		return Done{}, fmt.Errorf("log file: %w", err)
	}
	f, err := os.OpenFile(op.Path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return Done{}, fmt.Errorf("log file: %w", err)
	}
	return Done{}, f.Close()
}
