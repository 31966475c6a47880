package bundle

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// DirID tells a directory from any other that has had its path. It outlasts a
// reboot, and no program can change it. It is only ever compared for equality.
type DirID string

// IDOf returns the ID of the directory at path, or "" if that cannot be opened.
//
// A file system that uses an inode's number again gives the new inode another
// generation or birth time. One that has neither leaves those parts zero.
func IDOf(path string) DirID {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return ""
	}
	defer dir.Close()
	var stat unix.Statx_t
	if unix.Statx(int(dir.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &stat) != nil {
		return ""
	}
	generation, _ := unix.IoctlGetInt(int(dir.Fd()), getGeneration)
	return DirID(fmt.Sprintf("%x.%x.%x.%x", stat.Ino, generation, stat.Btime.Sec, stat.Btime.Nsec))
}

// getGeneration is FS_IOC_GETVERSION, which package unix lacks. It differs from
// FS_IOC_GETFLAGS only in its type letter, on every architecture.
const getGeneration = unix.FS_IOC_GETFLAGS&^0xff00 | 'v'<<8
