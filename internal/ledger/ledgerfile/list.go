package ledgerfile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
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

// Holds lists the runs whose tasks exist.
func (d Dir) Holds() (keys []Key, _ error) {
	names, err := Entries(d.Held())
	for _, name := range names {
		if k, ok := ParseKey(name); ok {
			keys = append(keys, k)
		}
	}
	return keys, err
}

// RunsOf lists the runs of one ID. Here and below, an empty namespace stands for all.
func (d Dir) RunsOf(namespace, id string) ([]Key, error) {
	return d.runs(namespace, tag(id)[:1], id+separator, Shard.EachName)
}

// LatestRunsOf is RunsOf without the runs that are known to have had a later one, unless they are the run that is given.
func (d Dir) LatestRunsOf(namespace, id, runID string) ([]Key, error) {
	wanted := id + separator + runID
	return d.runs(namespace, tag(id)[:1], id+separator, func(s Shard, visit func([]byte)) error {
		superseded := s.ReadSuperseded()
		return s.EachName(func(name []byte) {
			if string(name) == wanted || superseded.Find(name) == nil {
				visit(name)
			}
		})
	})
}

// LatestAmong leaves out the runs that are known to have had a later one, except those of an ID that would keep none.
func (d Dir) LatestAmong(keys []Key) []Key {
	type container struct{ namespace, id string }
	indexes, kept := map[Shard]*Index{}, map[container]bool{}
	isSuperseded := func(k Key) bool {
		shard := d.ShardOf(k.Namespace, k.ID)
		if indexes[shard] == nil {
			indexes[shard] = new(shard.ReadSuperseded())
		}
		return indexes[shard].Find([]byte(k.ID+separator+k.RunID)) != nil
	}
	var latest, earlier []Key
	for _, k := range keys {
		if isSuperseded(k) {
			earlier = append(earlier, k)
		} else {
			latest, kept[container{k.Namespace, k.ID}] = append(latest, k), true
		}
	}
	return append(latest, slices.DeleteFunc(earlier, func(k Key) bool { return kept[container{k.Namespace, k.ID}] })...)
}

// RunsWithPrefix lists the runs whose ID starts with prefix.
func (d Dir) RunsWithPrefix(namespace, prefix string) ([]Key, error) {
	return d.runs(namespace, hexDigits, prefix, Shard.EachName)
}

// RunsNamed lists the runs whose container may have had the name. Only the record can tell.
func (d Dir) RunsNamed(namespace, name string) ([]Key, error) {
	t := tag(ClipName(name))
	return d.runs(namespace, t[:1], "", func(s Shard, visit func([]byte)) error { return eachRun(s.nameLinks(), t+separator, visit) })
}

// runs lists the shards that have one of the digits, and keeps the names that start with prefix.
func (d Dir) runs(namespace, digits, prefix string, list func(Shard, func(name []byte)) error) ([]Key, error) {
	shards, err := d.shards(namespace, digits)
	keys, errs := make([][]Key, len(shards)), make([]error, len(shards))
	InParallel(len(shards), func(i int) {
		errs[i] = list(shards[i], func(name []byte) {
			if bytes.HasPrefix(name, []byte(prefix)) {
				keys[i] = append(keys[i], shards[i].Key(name))
			}
		})
	})
	return slices.Concat(keys...), cmp.Or(err, cmp.Or(errs...))
}

// NameLinksOf finds a run's name links the slow way, for when its record cannot say.
func (d Dir) NameLinksOf(k Key) (links []string) {
	shards, _ := d.Shards(k.Namespace)
	for _, s := range shards {
		names, _ := Entries(s.nameLinks()) // A link that stays behind misleads nobody.
		for _, name := range names {
			if strings.HasSuffix(name, separator+k.ID+separator+k.RunID) {
				links = append(links, filepath.Join(s.nameLinks(), name))
			}
		}
	}
	return links
}

// eachRun calls visit with the ID@RUN of each name in dir that has the form lead + ID@RUN.
func eachRun(dir, lead string, visit func(name []byte)) error {
	return eachEntry(dir, func(name []byte) {
		name, ok := bytes.CutPrefix(name, []byte(lead))
		if i := bytes.IndexByte(name, separator[0]); ok && i >= 0 && len(name)-i-1 == runIDSize {
			visit(name)
		}
	})
}

// Entries lists a directory in no order. One that does not exist is empty.
func Entries(dir string) (names []string, _ error) {
	err := eachEntry(dir, func(name []byte) {
		if name := string(name); name != "." && name != ".." {
			names = append(names, name)
		}
	})
	return names, err
}

// eachEntry calls visit with each name in a directory. Unlike package os, it allocates nothing for a name.
func eachEntry(path string, visit func(name []byte)) error {
	// Without the flag, a FIFO in a directory's place would make the reader wait.
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	// The offsets in the kernel's struct linux_dirent64.
	const lengthAt, nameAt = 16, 19
	buffer := buffers.Get().(*buffer)
	defer buffers.Put(buffer)
	for {
		n, err := uninterrupted(func() (int, error) { return unix.Getdents(int(dir.Fd()), buffer[:]) })
		if err != nil {
			return &fs.PathError{Op: "list", Path: path, Err: err}
		} else if n == 0 {
			return nil
		}
		for rest := buffer[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[lengthAt:]):] {
			name := rest[nameAt:]
			visit(name[:bytes.IndexByte(name, 0)])
		}
	}
}
