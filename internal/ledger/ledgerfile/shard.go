package ledgerfile

import (
	"path/filepath"
	"slices"
	"strings"
)

// A Shard is one directory of records.
type Shard struct {
	Dir       Dir
	Namespace string
	digit     string
}

// Shards returns the shards of a namespace, or of all if that is empty. Some may not exist yet.
func (d Dir) Shards(namespace string) ([]Shard, error) { return d.shards(namespace, hexDigits) }

// ShardOf returns the shard that has the runs of an ID.
func (d Dir) ShardOf(namespace, id string) Shard { return Shard{d, namespace, tag(id)[:1]} }

func (d Dir) shards(namespace, digits string) (shards []Shard, err error) {
	namespaces := []string{namespace}
	if namespace == "" {
		namespaces, err = Entries(d.join("runs"))
		namespaces = slices.DeleteFunc(namespaces, func(name string) bool { return ValidateNamespace(name) != nil })
	}
	for _, namespace := range namespaces {
		for digit := range strings.SplitSeq(digits, "") {
			shards = append(shards, Shard{d, namespace, digit})
		}
	}
	return shards, err
}

// Path returns the shard's directory.
func (s Shard) Path() string { return s.Dir.join("runs", s.Namespace, s.digit) }

// nameLinks returns the directory of the name links whose tag starts with the shard's digit.
func (s Shard) nameLinks() string { return s.Dir.join("names", s.Namespace, s.digit) }

// IndexPath returns the file of the shard's index.
func (s Shard) IndexPath() string {
	return filepath.Join(s.Dir.Indexes(), s.Namespace+separator+s.digit)
}

// SupersededPath returns the file of the shard's index of superseded runs.
func (s Shard) SupersededPath() string { return s.IndexPath() + separator + "superseded" }

// Key returns the key of the record with a file name that EachName gave.
func (s Shard) Key(name []byte) Key {
	id, run, _ := strings.Cut(string(name), separator)
	return Key{Namespace: s.Namespace, ID: id, RunID: run}
}

// EachName calls visit with the file name of each record, which is valid only during the call.
func (s Shard) EachName(visit func(name []byte)) error { return eachRun(s.Path(), "", visit) }
