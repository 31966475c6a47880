package disk

import (
	"hash/fnv"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

// lockArea waits for the operations of earlier workers on one area of the run.
func (w *work) lockArea(a area) (unlock func()) { return lock(w.LockFile, queueName(a, w.Task)) }

// lock waits for the byte of a file that stands for name. The file is in the server's
// directory, and without that there is no other server's worker to wait for.
func lock(file, name string) (unlock func()) {
	f, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return func() {}
	}
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(name))
	offset := int64(hash.Sum64() >> 2)
	_ = filelock.LockByte(f, offset) // If locks do not work here, the operation goes on without one, as above.
	return func() {
		filelock.UnlockByte(f, offset)
		_ = f.Close()
	}
}

// lockDir waits for the lock of a directory, which needs no new file. If the directory is gone, so is what it guarded.
func lockDir(path string) (unlock func()) {
	unlock, err := filelock.LockPath(path)
	if err != nil {
		return func() {}
	}
	return unlock
}
