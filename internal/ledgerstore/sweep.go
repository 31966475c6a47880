package ledgerstore

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// smallShard is the number of runs below which readers gain nothing from an index.
const smallShard = 16

// A sweep reads the records one at a time, brings the indexes up to date, and applies retention.
type sweep struct {
	*maintenance
	newBoot bool
	runs    []candidate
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
		runs: make([]candidate, 0, size+size/100), unsaved: map[ledgerfile.Shard]*ledgerfile.Index{},
	}
	for _, shard := range shards {
		m.note(s.survey(shard))
	}
	kept, evicted := m.keep.divide(s.runs, m.now)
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
	if err := shard.EachName(func(name []byte) {
		k := shard.Key(name)
		f, ok := s.inspect(k)
		if !ok {
			return
		}
		if f.Ended() {
			index.Entries = append(index.Entries, ledgerfile.NewEntry(name, f))
			if old.Find(name) == nil {
				index.Totals.Count(f.Record)
			}
		}
		if !s.isHeld(k) {
			s.runs = append(s.runs, newCandidate(name, f.Record))
		}
	}); err != nil {
		return err
	}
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
	var unsaved error
	err := shard.EachName(func(name []byte) {
		if !s.mayEvict(shard, name, evicted) {
			return
		}
		if unsaved == nil {
			unsaved = s.saveIndex(shard)
		}
		s.note(s.remove(shard.Key(name)))
	})
	// A full disk needs retention most, and has room for the index afterwards.
	if unsaved != nil {
		s.note(s.saveIndex(shard))
	}
	return err
}

func (s *sweep) mayEvict(shard ledgerfile.Shard, name []byte, evicted []candidate) bool {
	i, found := slices.BinarySearchFunc(evicted, candidate{name: shortName(name)}, byName)
	if !found {
		return false
	}
	k := shard.Key(name)
	f, err := s.dir.Read(k)
	if err != nil {
		s.note(err)
		return false
	}
	// Short names collide, so the time must match too.
	for run := newCandidate(name, s.boot.Settle(f.Record)); i < len(evicted) && evicted[i].name == run.name; i++ {
		if evicted[i].endedAt == run.endedAt {
			return !s.isHeld(k) && (s.keep.Spare == nil || !s.keep.Spare(f.Bundle, k.RunID))
		}
	}
	return false
}

// saveIndex saves the shard's index, if it is unsaved.
func (s *sweep) saveIndex(shard ledgerfile.Shard) error {
	index := s.unsaved[shard]
	if index == nil {
		return nil
	}
	file, err := s.createTemp()
	if err != nil {
		return err
	}
	defer file.Close()
	defer os.Remove(file.Name())
	if _, err = file.Write(index.Encode()); err == nil {
		err = syncData(file)
	}
	if err == nil {
		err = inDir(s.dir.Indexes(), func() error { return os.Rename(file.Name(), shard.IndexPath()) })
	}
	if err == nil {
		delete(s.unsaved, shard)
	}
	return err
}

// oldest returns the first end among the runs, or the zero time if there are none.
func oldest(runs []candidate) time.Time {
	if len(runs) == 0 {
		return time.Time{}
	}
	return time.Unix(0, slices.MinFunc(runs, byEnd).endedAt).UTC()
}
