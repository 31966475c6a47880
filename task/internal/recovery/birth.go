package recovery

import (
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// birthNote is an empty file that an earlier release left in a work directory. Its
// modification time stands in for the directory's birth time.
const birthNote = "sandbox-shim-birth"

// birth returns when a work directory was made. Only that can match it with a record that has no WorkDirID.
func birth(dir string) (time.Time, error) {
	at, exact, err := statBirth(dir)
	if err == nil && !exact {
		if note, err := os.Lstat(filepath.Join(dir, birthNote)); err == nil {
			return note.ModTime(), nil
		}
	}
	return at, err
}

// statBirth gives the modification time if it cannot be exact.
func statBirth(dir string) (_ time.Time, exact bool, _ error) {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_BTIME|unix.STATX_MTIME, &stat); err != nil {
		return time.Time{}, false, &fs.PathError{Op: "stat", Path: dir, Err: err}
	}
	at := stat.Mtime
	if exact = stat.Mask&unix.STATX_BTIME != 0; exact {
		at = stat.Btime
	}
	return time.Unix(at.Sec, int64(at.Nsec)), exact, nil
}
