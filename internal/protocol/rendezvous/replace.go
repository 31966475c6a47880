package rendezvous

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Inode tells a directory from one that has replaced it. It is zero if there is none.
type Inode uint64

// Inode returns that of the directory which has the path now.
func (d Dir) Inode() Inode {
	var dir unix.Stat_t
	_ = unix.Lstat(string(d), &dir)
	return Inode(dir.Ino)
}

// Replace puts an unlocked directory in the place of one whose lock cannot be had, and reports
// false if another keeper has done so. The holder may be beyond the reach of SIGKILL, or be a keeper
// that is stopped. A server that has the old directory finds itself displaced, and exits.
//
// Two keepers can both get past the check, since a lock here could stick as well. That costs one more start of a server.
func (d Dir) Replace(stuck Inode) (bool, error) {
	parent, err := d.openParent()
	if err != nil {
		return false, err
	}
	defer parent.Close()
	place := procPath(parent, filepath.Base(string(d)))
	other := fmt.Sprintf("%s.%d", place, os.Getpid())
	if err := os.Mkdir(other, 0o700); err != nil {
		return false, fmt.Errorf("replace %s: %w", d, err)
	}
	defer os.RemoveAll(other)
	// The disk workers and spools that have locked a byte of the locks file must stay in one file.
	for _, name := range []string{logName, locksName, mountsName, crashesName} {
		_ = os.Link(filepath.Join(place, name), filepath.Join(other, name))
	}
	if d.Inode() != stuck {
		return false, nil
	}
	_ = os.Rename(filepath.Join(place, unwrittenName), filepath.Join(other, unwrittenName))
	if err := unix.Renameat2(unix.AT_FDCWD, other, unix.AT_FDCWD, place, unix.RENAME_EXCHANGE); err != nil {
		return false, fmt.Errorf("replace %s: %w", d, err)
	}
	return true, nil
}
