package ledgerfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Shard is one directory of records.
type Shard struct {
	Dir       Dir
	Namespace string
	digit     string
}

// Shards returns the shards of a namespace, or of all if that is empty. Some may not exist yet.
func (d Dir) Shards(namespace string) (shards []Shard, err error) {
	namespaces := []string{namespace}
	if namespace == "" {
		namespaces, err = d.Namespaces()
	}
	for _, namespace := range namespaces {
		for digit := range strings.SplitSeq(hexDigits, "") {
			shards = append(shards, Shard{d, namespace, digit})
		}
	}
	return shards, err
}

// Path returns the shard's directory.
func (s Shard) Path() string { return s.Dir.join("runs", s.Namespace, s.digit) }

// IndexPath returns the file of the shard's index.
func (s Shard) IndexPath() string {
	return filepath.Join(s.Dir.Indexes(), s.Namespace+separator+s.digit)
}

// Key returns the key of the record with a file name that EachName gave.
func (s Shard) Key(name []byte) Key {
	id, run, _ := strings.Cut(string(name), separator)
	return Key{Namespace: s.Namespace, ID: id, RunID: run}
}

// EachName calls visit with the file name of each record, which is valid only
// during the call. Unlike package os, it allocates nothing for a name.
func (s Shard) EachName(visit func(name []byte)) error {
	dir, err := os.OpenFile(s.Path(), os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	// The offsets in the kernel's struct linux_dirent64.
	const lengthAt, nameAt = 16, 19
	buffer := make([]byte, 64<<10)
	for {
		n, err := uninterrupted(func() (int, error) { return unix.Getdents(int(dir.Fd()), buffer) })
		if err != nil {
			return &fs.PathError{Op: "list", Path: s.Path(), Err: err}
		} else if n == 0 {
			return nil
		}
		for rest := buffer[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[lengthAt:]):] {
			name := rest[nameAt:]
			name = name[:bytes.IndexByte(name, 0)]
			if i := bytes.IndexByte(name, separator[0]); i >= 0 && len(name)-i-1 == runIDSize {
				visit(name)
			}
		}
	}
}
