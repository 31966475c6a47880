package disk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Prepare makes a new task's bundle ready for the runtime.
type Prepare struct{ Rootfs []mount.Mount }

func (op Prepare) run(w *work) (Inspection, error) {
	// The manifest is first, so that whatever follows can be found and undone without the keeper.
	unlock := w.lockArea(inBundle)
	_, err := SaveManifest{}.run(w)
	if unlock(); err == nil && len(op.Rootfs) > 0 {
		err = w.mountRootfs(op.Rootfs)
	}
	return Inspection{Runtime: w.runtimePath(), WorkDir: w.Bundle.Work()}, err
}

func (w *work) mountRootfs(mounts []mount.Mount) error {
	// A mount of an overlay empties its work directory. One that completed late
	// would do that under the next run that was given the same snapshot.
	defer lock(w.LockFile, fmt.Sprint(mounts))()
	target := w.Bundle.Rootfs()
	if Disowned(w.Task) {
		return errDisowned
	}
	if err := os.Mkdir(target, 0o711); err != nil && !os.IsExist(err) {
		return err
	}
	// An earlier try may have got this far. Reading all the node's mounts is slow, so that is done only on a sign of it.
	if !isBare(target) {
		if err := w.unmountRootfs(); err != nil {
			return err
		}
	}
	for i, m := range mounts {
		if i > 0 && Disowned(w.Task) {
			return errDisowned // the last mount was late
		}
		if err := m.Mount(target); err != nil {
			return fmt.Errorf("failed to mount rootfs: %w", err)
		}
	}
	return nil
}

// isBare reports whether nothing can be mounted on a directory or below it.
func isBare(path string) bool {
	if mounted, err := mountinfo.Mounted(path); mounted || err != nil {
		return false
	}
	dir, err := os.Open(path)
	if err != nil {
		return false
	}
	defer dir.Close()
	_, err = dir.Readdirnames(1)
	return errors.Is(err, io.EOF)
}

// Unmount unmounts the task's root file system.
type Unmount struct{}

func (Unmount) run(w *work) (Done, error) { return Done{}, w.unmountRootfs() }

// unmountRootfs does without mount.UnmountRecursive, which goes on until nothing is
// mounted. After an unmount that was stuck, that would take the next run's mount.
func (w *work) unmountRootfs() error {
	target, err := mount.CanonicalizePath(w.Bundle.Rootfs())
	if !w.HasRootfs || os.IsNotExist(err) {
		return nil
	} else if err != nil {
		return err
	}
	// Most tasks have one mount. Reading all the node's for each would take time that grows with their square.
	if !replaced(w.Task) {
		_ = unix.Unmount(target, 0)
	}
	if isBare(target) {
		return nil
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(target))
	for _, m := range slices.Backward(mounts) {
		if replaced(w.Task) {
			return nil
		}
		// The last one decides, since it cannot go while any other remains.
		if err = mount.Unmount(m.Mountpoint, 0); os.IsNotExist(err) {
			err = nil
		}
	}
	if err != nil {
		return fmt.Errorf("failed to unmount rootfs: %w", err)
	}
	return nil
}
