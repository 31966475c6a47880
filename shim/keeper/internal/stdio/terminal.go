package stdio

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// receiveMaster takes a terminal's master from the runtime's console socket.
func receiveMaster(listener *os.File) (*os.File, error) {
	deadline := time.Now().Add(limits.Handover)
	_ = listener.SetDeadline(deadline)
	conn, _, err := unixsock.Accept(listener)
	if err != nil {
		return nil, fmt.Errorf("the runtime did not connect: %w", err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(deadline)
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}

	var name [256]byte
	rights := make([]byte, unix.CmsgSpace(4))
	var size int
	var recvErr error
	err = raw.Read(func(fd uintptr) bool {
		_, size, _, _, recvErr = unix.Recvmsg(int(fd), name[:], rights, unix.MSG_CMSG_CLOEXEC)
		return !errors.Is(recvErr, unix.EAGAIN)
	})
	if err = errors.Join(err, recvErr); err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(rights[:size])
	if err != nil || len(messages) == 0 {
		return nil, errors.New("the runtime sent no descriptor")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) == 0 {
		return nil, errors.New("the runtime sent no descriptor")
	}
	_ = unix.SetNonblock(fds[0], true)
	return os.NewFile(uintptr(fds[0]), "terminal"), nil
}

// Resize sets the size of the terminal. Without one, or after its end, it does nothing.
func (s *Set) Resize(width, height uint16) (err error) {
	if s.terminal != nil {
		unixsock.Control(s.terminal.file, func(fd int) {
			err = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: width, Row: height})
		})
	}
	return err
}
