package keeper

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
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

// awaitBind waits for the start command, which closes the keeper's stdin when it has bound the socket, or dies.
func awaitBind() bool {
	_, _ = os.Stdin.Read(make([]byte, 1))
	listens, _ := unix.GetsockoptInt(listenerFD, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
	return listens != 0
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
			stderr.Printf("make the socket again: %v", err)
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
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return unixsock.WithoutStale(path, func() error {
		if !k.needsSocketFile() { // another call made it meanwhile
			return nil
		}
		listener, err := unixsock.Listen(path)
		if errors.Is(err, unix.EADDRINUSE) {
			return fmt.Errorf("another process listens at %s", path)
		} else if err != nil {
			return err
		}
		file, _ := identify(path)
		stderr.Printf("made the socket %s again", path)
		k.mu.Lock()
		defer k.mu.Unlock()
		k.listen(listener, file)
		return nil
	})
}

// unlinkSocket removes the socket file, unless the path is another keeper's by now.
// It comes before the exit, since whoever sees the socket close may make a new one.
// The caller holds mu.
func (k *keeper) unlinkSocket() {
	if k.socket.isAt(k.hello.Socket) {
		_ = os.Remove(k.hello.Socket)
	}
}
