package ledgerstore

import (
	"slices"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// succession finds the ended runs of one shard that another of their ID has followed.
type succession struct {
	latest     map[lineage]latestRun
	superseded ledgerfile.Index
}

// A lineage keeps the runs of earlier versions apart, since their order among the others is uncertain.
type lineage struct {
	id       string
	numbered bool
}

type latestRun struct {
	created ledgerfile.Creation
	name    uint64
}

func (s *succession) add(name []byte, r ledgerfile.Record) {
	key, run := lineage{r.ID, r.BootNumber != 0}, latestRun{ledgerfile.CreationOf(r), ledgerfile.HashName(name)}
	if other, ok := s.latest[key]; ok {
		if other.created.Compare(run.created) > 0 {
			run, other = other, run
		}
		s.superseded.Entries = append(s.superseded.Entries, ledgerfile.Entry{Name: other.name})
	}
	s.latest[key] = run
}

// saveSuperseded ignores a failure, which only makes readers slower.
func (s *sweep) saveSuperseded(shard ledgerfile.Shard, runs *ledgerfile.Index) {
	if runs.Sort(); len(runs.Entries) >= smallShard && !slices.Equal(runs.Entries, shard.ReadSuperseded().Entries) {
		_ = s.writeIndex(shard.SupersededPath(), runs)
	}
}
