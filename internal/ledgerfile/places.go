package ledgerfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// Places returns this directory and those that it points to, if they exist, each once.
func (d Dir) Places() ([]Dir, error) {
	pointers, err := Entries(d.Elsewhere())
	if err != nil {
		return nil, err
	}
	paths := []string{string(d)}
	for _, name := range pointers {
		if target, err := os.Readlink(filepath.Join(d.Elsewhere(), name)); err == nil {
			paths = append(paths, target)
		}
	}
	slices.Sort(paths[1:])

	var places []Dir
	var seen []fs.FileInfo
	for _, path := range paths {
		info, err := os.Stat(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(seen, func(other fs.FileInfo) bool { return os.SameFile(info, other) }) {
			seen, places = append(seen, info), append(places, Dir(path))
		}
	}
	return places, nil
}
