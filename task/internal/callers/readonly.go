package callers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/node/features"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// ProtectSubmounts makes the read-only mounts of Docker and nerdctl recursive, where the kernel
// and the runtime can do that. Both do it themselves, but only for a runtime with runc's name.
// It writes to the bundle, and so is for the disk worker. searchPath is the runtime's PATH.
func ProtectSubmounts(t *state.Task, spec bundle.Spec, searchPath string) error {
	mounts := spec.WantRecursiveReadOnly(t.ID, readByDocker(t))
	if len(mounts) == 0 || !hasMountSetattr() {
		return nil
	}
	// By the time that a slow runtime has answered, the path may lead to the next run's bundle.
	dir, err := os.OpenRoot(string(t.Bundle))
	if err != nil {
		return err
	}
	defer dir.Close()
	if bundle.IDOf(string(t.Bundle)) != t.BundleID {
		return errors.New("the bundle has been replaced")
	}
	if !knowsRecursiveReadOnly(t.Runtime.Path, searchPath) {
		return nil
	}
	if err := bundle.MakeRecursiveReadOnly(dir, mounts); err != nil {
		return fmt.Errorf("make the read-only mounts recursive: %w", err)
	}
	return nil
}

// hasMountSetattr makes a call that changes nothing. It fails before Linux 5.12, and under a seccomp filter that forbids it.
func hasMountSetattr() bool { return unix.MountSetattr(-1, "", 0, &unix.MountAttr{}) == nil }

// knowsRecursiveReadOnly asks every time. A runtime that does not know rro ignores it,
// so an answer that had outlived a downgrade would leave the whole mount writable.
func knowsRecursiveReadOnly(runtime, searchPath string) bool {
	list, err := features.Of(context.Background(), runtime, searchPath)
	return err == nil && slices.Contains(list.MountOptions, "rro")
}
