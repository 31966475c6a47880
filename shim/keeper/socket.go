package keeper

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
)

// fileID identifies a file. A socket file's stays unique for as long as its
// listener is open, even if the file is removed.
type fileID struct{ device, inode uint64 }

func identify(path string) (fileID, bool) {
	var stat unix.Stat_t
	err := unix.Lstat(path, &stat)
	return fileID{uint64(stat.Dev), stat.Ino}, err == nil //nolint:unconvert // 32 bits on some machines
}

// socket is where containerd reaches the keeper.
type socket struct {
	listener *os.File
	file     fileID
}

// isAt reports whether path leads to this socket.
func (s socket) isAt(path string) bool {
	file, exists := identify(path)
	return exists && file == s.file
}

// listen serves a listener that was just bound to the keeper's path. The caller holds mu.
func (k *keeper) listen(listener *os.File, file fileID) {
	_ = k.socket.listener.Close()
	k.socket = socket{listener, file}
	go k.acceptClients(listener)
}

func (k *keeper) needsSocketFile() bool {
	k.mu.Lock()
	s, leaving := k.socket, k.leaving
	k.mu.Unlock()
	return !leaving && !s.isAt(k.hello.Socket)
}

// repairSocket calls relisten in the background, if there is need.
func (k *keeper) repairSocket() {
	if !k.needsSocketFile() {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.startJob(func() {
		if err := k.relisten(); err != nil {
			logf("make the socket again: %v", err)
		}
	})
}

// relisten makes the socket file again if it is gone. Without it, a restarting
// containerd would take the keeper for dead, and kill its containers.
func (k *keeper) relisten() error {
	if !k.needsSocketFile() {
		return nil
	}
	path := k.hello.Socket
	dir, err := lockDir(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	if !k.needsSocketFile() { // another call made it meanwhile
		return nil
	}
	if conn, err := unixsock.Dial(path); err == nil {
		_ = conn.Close()
		return fmt.Errorf("another process listens at %s", path)
	} else if errors.Is(err, unix.ECONNREFUSED) {
		_ = os.Remove(path)
	}
	listener, err := unixsock.Listen(path)
	if err != nil {
		return err
	}
	file, _ := identify(path)
	logf("made the socket %s again", path)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.listen(listener, file)
	return nil
}

// lockDir takes the lock under which the shim's start command makes sockets too.
// Closing the directory releases it.
func lockDir(path string) (*os.File, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		_ = dir.Close()
		return nil, &os.PathError{Op: "lock", Path: path, Err: err}
	}
	return dir, nil
}

// unlinkSocket removes the socket file, unless the path is another keeper's by now.
// It comes before the exit, since whoever sees the socket close may make a new one.
// The caller holds mu.
func (k *keeper) unlinkSocket() {
	if k.socket.isAt(k.hello.Socket) {
		_ = os.Remove(k.hello.Socket)
	}
}
