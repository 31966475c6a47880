package recovery

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// A run is a record and its place.
type run struct {
	ledger ledgerfile.Dir
	key    ledgerfile.Key
	held   bool
	// Record is nil until it has been read.
	*ledgerfile.Record
}

// A containerName is how the ledger knows a container.
type containerName struct{ namespace, id string }

// A runIndex finds the runs of a container by file names alone.
type runIndex struct {
	ledgers []ledgerfile.Dir
	problem func(error)
	// held has the runs whose tasks existed when the search began.
	held map[containerName][]run
	// shards has a function for each shard that has been needed, which returns its list.
	shards sync.Map
}

func newRunIndex(root string, problem func(error)) (*runIndex, error) {
	ledgers, err := ledgerfile.DefaultDir(root).Places()
	if err != nil {
		return nil, err
	}
	x := &runIndex{ledgers: ledgers, problem: problem, held: map[containerName][]run{}}
	for _, dir := range ledgers {
		keys, err := dir.Holds()
		if err != nil {
			problem(err)
		}
		for _, key := range keys {
			n := containerName{key.Namespace, key.ID}
			x.held[n] = append(x.held[n], run{ledger: dir, key: key, held: true})
		}
	}
	return x, nil
}

// all returns every run that has had a name. It lists a sixteenth of the namespace's records, once for all the names there.
func (x *runIndex) all(n containerName) (runs []run) {
	for _, dir := range x.ledgers {
		shard := dir.ShardOf(n.namespace, n.id)
		list, _ := x.shards.LoadOrStore(shard, sync.OnceValue(func() map[string][]ledgerfile.Key { return x.list(shard) }))
		for _, key := range list.(func() map[string][]ledgerfile.Key)()[n.id] {
			held := slices.ContainsFunc(x.held[n], func(r run) bool { return r.key == key })
			runs = append(runs, run{ledger: dir, key: key, held: held})
		}
	}
	return runs
}

func (x *runIndex) list(shard ledgerfile.Shard) map[string][]ledgerfile.Key {
	byID := map[string][]ledgerfile.Key{}
	if err := shard.EachName(func(name []byte) {
		key := shard.Key(name)
		byID[key.ID] = append(byID[key.ID], key)
	}); err != nil {
		x.problem(fmt.Errorf("read the ledger: %w", err))
	}
	return byID
}

// readInOrder returns the runs that can be read, oldest first, and a problem if another cannot.
func readInOrder(runs []run) (history []run, problem error) {
	for _, r := range runs {
		if r.key.Validate() != nil {
			continue
		}
		if f, err := r.ledger.Read(r.key); err == nil {
			r.Record = &f.Record
			history = append(history, r)
		} else if !errors.Is(err, fs.ErrNotExist) { // otherwise retention has just taken it
			problem = err
		}
	}
	ledgerfile.Sort(history, func(r run) ledgerfile.Creation { return ledgerfile.CreationOf(*r.Record) })
	return history, problem
}
