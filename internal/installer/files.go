package installer

import (
	"errors"
	"io"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/containerd/containerd/v2/pkg/atomicfile"
)

const programMode = 0o755

// A file is what is, or should be, at a path. With neither content nor a link, that is nothing.
type file struct {
	path, content, link string
	mode                fs.FileMode
}

func (f file) isAbsent() bool { return f == file{path: f.path} }

func readFile(path string) (f file, err error) {
	f.path = path
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return f, nil
	case err != nil:
		return f, err
	case info.Mode().Type() == fs.ModeSymlink:
		f.link, err = os.Readlink(path)
		return f, err
	}
	content, err := os.ReadFile(path)
	f.content, f.mode = string(content), info.Mode().Perm()
	return f, err
}

// write replaces the file in one step, so nobody sees half of it, and a running program is not disturbed.
func (f file) write() error {
	if f.isAbsent() {
		log.Print("removing ", f.path)
		return os.Remove(f.path)
	}
	log.Print("writing ", f.path)
	if err := os.MkdirAll(filepath.Dir(f.path), 0o755); err != nil {
		return err
	}
	if f.link != "" {
		_ = os.Remove(f.path + ".new") // An interrupted run may have left it.
		if err := os.Symlink(f.link, f.path+".new"); err != nil {
			return err
		}
		return os.Rename(f.path+".new", f.path)
	}
	old, oldErr := os.Stat(f.path)
	out, err := atomicfile.New(f.path, f.mode)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(out, f.content); err != nil {
		return errors.Join(err, out.Cancel())
	}
	// A configuration file stays its owner's, as under MicroK8s, where a group may edit it. A program is root's.
	if err := out.Close(); err != nil || oldErr != nil || f.mode == programMode {
		return err
	}
	owner := old.Sys().(*syscall.Stat_t)
	return os.Chown(f.path, int(owner.Uid), int(owner.Gid))
}

// A fileChange is from what is on disk to what should be.
type fileChange struct{ from, to file }

// changes leaves out the files that are on disk already.
func changes(files []file) (differing []fileChange, _ error) {
	for _, f := range files {
		old, err := readFile(f.path)
		if err != nil {
			return nil, err
		} else if old != f {
			differing = append(differing, fileChange{old, f})
		}
	}
	return differing, nil
}

// apply writes the files that differ, in order, or else none. Applying its result undoes that.
func apply(files []file) (undo []file, _ error) {
	differing, err := changes(files)
	if err != nil {
		return nil, err
	}
	for _, c := range differing {
		if err := c.to.write(); err != nil {
			// The file that failed may have been replaced too, though not given to its owner.
			written, undoErr := changes(slices.Insert(undo, 0, c.from))
			for _, back := range written {
				undoErr = errors.Join(undoErr, back.to.write())
			}
			return nil, errors.Join(err, undoErr)
		}
		undo = slices.Insert(undo, 0, c.from)
	}
	return undo, nil
}

// without returns what removes the files, last first.
func without(files []file) (gone []file) {
	for _, f := range slices.Backward(files) {
		gone = append(gone, file{path: f.path})
	}
	return gone
}
