package ledgerfile

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// Creation is a run's place in the order of runs. See the package comment.
type Creation struct {
	bootID     string
	bootNumber uint64
	uptime     time.Duration
	wall       time.Time
	runID      string
}

// CreationOf returns a run's place.
func CreationOf(r Record) Creation {
	return Creation{bootID: r.BootID, bootNumber: r.BootNumber, uptime: r.CreatedUptime, wall: r.CreatedAt, runID: r.RunID}
}

// Compare orders two runs. It goes by the wall clock only if one has nothing else.
// That makes it unfit for sorting, which Sort does.
func (c Creation) Compare(other Creation) int {
	switch {
	case c.bootNumber == 0 || other.bootNumber == 0:
		return c.compareWall(other)
	case c.bootID == other.bootID: // Two ledger directories may have different numbers for it.
		return cmp.Or(cmp.Compare(c.uptime, other.uptime), c.compareWall(other))
	default:
		return cmp.Or(cmp.Compare(c.bootNumber, other.bootNumber), c.compareWall(other))
	}
}

func (c Creation) compareWall(other Creation) int {
	return cmp.Or(c.wall.Compare(other.wall), strings.Compare(c.runID, other.runID))
}

// Sort puts runs in order of creation.
//
// The runs of an earlier version need not be the oldest, since that version may
// have been installed again. So they keep the places that the wall clock gives
// them, and the other runs are sorted among the remaining places.
func Sort[Run any](runs []Run, creation func(Run) Creation) {
	slices.SortFunc(runs, func(a, b Run) int { return creation(a).compareWall(creation(b)) })
	unnumbered := func(r Run) bool { return creation(r).bootNumber == 0 }
	numbered := slices.DeleteFunc(slices.Clone(runs), unnumbered)
	slices.SortFunc(numbered, func(a, b Run) int { return creation(a).Compare(creation(b)) })
	for i, r := range runs {
		if !unnumbered(r) {
			runs[i], numbered = numbered[0], numbered[1:]
		}
	}
}
