package main

import (
	"fmt"
	"io"
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
)

// These are _IOWR('X', 119, int) and _IOWR('X', 120, int) in linux/fs.h, which x/sys does not have.
const (
	ioctlFreeze = 0xc0045877
	ioctlThaw   = 0xc0045878
)

// freeze keeps the file system of descriptor 3 frozen until stdin closes.
func freeze() error {
	const directory = 3
	// Outlive whatever ends the test: a node with a frozen disk cannot be destroyed.
	signal.Ignore(unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGPIPE)
	if err := unix.IoctlSetInt(directory, ioctlFreeze, 0); err != nil {
		return os.NewSyscallError("FIFREEZE", err)
	}
	fmt.Println()
	_, _ = io.Copy(io.Discard, os.Stdin)
	return os.NewSyscallError("FITHAW", unix.IoctlSetInt(directory, ioctlThaw, 0))
}
