package disk

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// A client that drops its FIFOs (see callers.Needs) cannot attach to the container again. New FIFOs
// would not be the ones that the keeper has open, and Linux cannot give a removed file a name
// again. So the bundle has a second name for each of them from the start.

// spareNames returns the second name of each of init's FIFOs, by the first.
func spareNames(t *state.Task) map[string]string {
	if !callers.Of(t).DropsFIFOs {
		return nil
	}
	stdio := t.Init.Stdio
	names := map[string]string{stdio.Stdin: t.Bundle.Private("stdin"), stdio.Stdout: t.Bundle.Private("stdout"), stdio.Stderr: t.Bundle.Private("stderr")}
	delete(names, "")
	return names
}

func keepFIFOs(t *state.Task) {
	for path, spare := range spareNames(t) {
		_ = os.Link(path, spare) // The container runs without it too.
	}
}

// RestoreFIFOs puts back those of init's FIFOs that its client has dropped. If one has no second
// name, the client at least has the directory again, and makes a new FIFO in it.
func RestoreFIFOs(t *state.Task) error {
	for path, spare := range spareNames(t) {
		if _, err := os.Lstat(path); err == nil {
			continue
		}
		for _, err := range []error{os.Mkdir(filepath.Dir(path), 0o700), os.Link(spare, path)} {
			if err != nil && !errors.Is(err, fs.ErrExist) && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}
