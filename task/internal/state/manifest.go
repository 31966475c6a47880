package state

import (
	"fmt"
	"os"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
)

// The manifest is a copy of a task's state in its bundle, for cleaning up when
// the keeper is gone. It is written before Create makes anything, when init's
// pid is known, and when the task is deleted.
const manifestName = "task.json"

// Journal returns the file in which the keeper notes init's exit.
func (t *Task) Journal() string { return t.Bundle.Private("exit") }

// WriteManifest replaces the manifest. It needs no flush: bundles end with the boot.
func (t *Task) WriteManifest() error {
	path := t.Bundle.Private(manifestName)
	err := os.WriteFile(path+".new", Encode(t), 0o600)
	if err == nil {
		err = os.Rename(path+".new", path)
	}
	if err != nil {
		_ = os.Remove(path + ".new")
		return fmt.Errorf("save the task's state: %w", err)
	}
	return nil
}

// ReadManifest reads the manifest of a bundle.
func ReadManifest(dir bundle.Dir) (*Task, error) {
	path := dir.Private(manifestName)
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	t, err := Decode[Task](content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

// Disowned reports whether containerd has given the task up without asking its
// keeper: it has run the shim's delete command, or removed or reused the bundle.
func (t *Task) Disowned() bool {
	m, err := ReadManifest(t.Bundle)
	if err == nil {
		return m.RunID != t.RunID || m.Salvaged
	}
	_, err = os.Stat(t.Bundle.Private(""))
	return os.IsNotExist(err)
}
