package ledgerstore

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// smallShard is the number of runs below which readers gain nothing from an index.
const smallShard = 16

// A sweep reads the records one at a time, brings the indexes up to date, and applies retention.
type sweep struct {
	*maintenance
	newBoot bool
	runs    []candidate
	running map[series]bool
	// unsaved has the indexes that must be saved before their shard loses a record.
	unsaved map[ledgerfile.Shard]*ledgerfile.Index
}

func (m *maintenance) sweep(last sweepNotes) error {
	shards, err := m.dir.Shards("")
	if err != nil {
		return err
	}
	// Growing the list would need twice its memory.
	size := 0
	for _, shard := range shards {
		_ = shard.EachName(func([]byte) { size++ }) // survey reports the error.
	}
	s := sweep{
		maintenance: m, newBoot: last.BootID != m.boot.ID,
		runs: make([]candidate, 0, size+size/100), running: map[series]bool{}, unsaved: map[ledgerfile.Shard]*ledgerfile.Index{},
	}
	for _, shard := range shards {
		m.note(s.survey(shard))
	}
	kept, evicted := m.keep.divide(s.runs, s.running, m.now)
	if len(evicted) > 0 {
		slices.SortFunc(evicted, byName)
		for _, shard := range shards {
			m.note(s.evict(shard, evicted))
		}
	}
	m.noteSweep(last, kept)
	return nil
}

func (s *sweep) survey(shard ledgerfile.Shard) error {
	old := shard.ReadIndex()
	index := ledgerfile.Index{Totals: old.Totals, Entries: make([]ledgerfile.Entry, 0, len(old.Entries))}
	ended := succession{latest: map[lineage]latestRun{}}
	if err := shard.EachName(func(name []byte) {
		k := shard.Key(name)
		// The hold comes first. A run that ended after the read would otherwise be aged from its creation.
		held := s.isHeld(k)
		f, ok := s.inspect(k)
		if !ok {
			return
		}
		if f.Ended() {
			ended.add(name, f.Record)
			index.Entries = append(index.Entries, ledgerfile.NewEntry(name, f))
			if old.Find(name) == nil {
				index.Totals.Count(f.Record)
			}
		}
		run := newCandidate(name, f.Record)
		if held {
			s.running[run.series()] = true
			return
		}
		if f.BootID == s.boot.ID && run.boot != 0 {
			// The clock may have been set forward since, but no run is older than its creation.
			run.endedAt = max(run.endedAt, s.boot.Time.Add(run.created).UnixNano())
		}
		s.runs = append(s.runs, run)
	}); err != nil {
		return err
	}
	s.saveSuperseded(shard, &ended.superseded)
	index.Sort()
	if !slices.Equal(index.Entries, old.Entries) {
		if s.unsaved[shard] = &index; len(index.Entries) >= smallShard {
			_ = s.saveIndex(shard) // evict tries again. Until then, readers are only slower.
		}
	}
	return nil
}

// inspect repairs what is amiss with one record, and returns it if it is readable.
func (s *sweep) inspect(k ledgerfile.Key) (ledgerfile.File, bool) {
	f, err := s.dir.Read(k)
	if errors.Is(err, ledgerfile.ErrDamaged) {
		s.note(s.setAsideIfDamaged(k))
		return f, false
	} else if err != nil {
		s.note(err)
		return f, false
	}
	if !f.Ended() && f.BootID != s.boot.ID {
		s.note(s.markLost(k))
	}
	if s.newBoot && f.Name != "" {
		if err := link(s.dir.Record(k), s.dir.NameLink(k, f.Name)); !errors.Is(err, fs.ErrExist) {
			s.note(err)
		}
	}
	f.Record = s.dir.Complete(f.Record, s.boot)
	return f, true
}

// evict removes the shard's share of the evicted runs, which are sorted by name.
func (s *sweep) evict(shard ledgerfile.Shard, evicted []candidate) error {
	type leaver struct {
		ledgerfile.Key
		bundle    string
		container time.Time
		created   ledgerfile.Creation
	}
	var leavers []leaver
	listErr := shard.EachName(func(name []byte) {
		if r, ok := s.readIfEvicted(shard, name, evicted); ok {
			// A container is no younger than its run.
			leavers = append(leavers, leaver{ledgerfile.KeyOf(r), r.Bundle, cmp.Or(r.ContainerCreatedAt, r.CreatedAt), ledgerfile.CreationOf(r)})
		}
	})
	if len(leavers) == 0 {
		return listErr
	}
	if err := s.forget(func(f *ledgerfile.Forgotten) {
		for _, run := range leavers {
			f.Add(run.Namespace, run.ID, run.container)
		}
	}); err != nil {
		return err
	}
	// A full disk needs retention most, and has room for the index afterwards.
	_ = s.saveIndex(shard)
	// A run that outlasted a later one of its ID, even until a crash, would pass for the latest.
	ledgerfile.Sort(leavers, func(run leaver) ledgerfile.Creation { return run.created })
	for _, run := range leavers {
		if !s.isHeld(run.Key) && (s.keep.Spare == nil || !s.keep.Spare(run.bundle, run.RunID)) {
			s.note(s.remove(run.Key))
		}
	}
	return errors.Join(listErr, s.saveIndex(shard))
}

func (s *sweep) readIfEvicted(shard ledgerfile.Shard, name []byte, evicted []candidate) (r ledgerfile.Record, _ bool) {
	i, found := slices.BinarySearchFunc(evicted, candidate{name: shortName(name)}, byName)
	if !found {
		return r, false
	}
	f, err := s.dir.Read(shard.Key(name))
	if err != nil {
		s.note(err)
		return r, false
	}
	// Short names collide, so more must match.
	for run := newCandidate(name, s.boot.Settle(f.Record)); i < len(evicted) && evicted[i].name == run.name; i++ {
		if evicted[i].is(run) {
			return f.Record, true
		}
	}
	return r, false
}

// saveIndex saves the shard's index, if it is unsaved.
func (s *sweep) saveIndex(shard ledgerfile.Shard) error {
	index := s.unsaved[shard]
	if index == nil {
		return nil
	}
	err := s.writeIndex(shard.IndexPath(), index)
	if err == nil {
		delete(s.unsaved, shard)
	}
	return err
}

func (s *sweep) writeIndex(path string, index *ledgerfile.Index) error {
	return s.withTemp(index.Encode(), func(temp string) error {
		return inDir(s.dir.Indexes(), func() error { return os.Rename(temp, path) })
	})
}

// oldest returns the first end among the runs, or the zero time if there are none.
func oldest(runs []candidate) time.Time {
	if len(runs) == 0 {
		return time.Time{}
	}
	return time.Unix(0, slices.MinFunc(runs, byEnd).endedAt).UTC()
}
