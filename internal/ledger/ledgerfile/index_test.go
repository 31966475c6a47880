package ledgerfile

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestIndexFindsWhatWasAdded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var index Index
		names := rapid.SliceOfDistinct(rapid.StringMatching(`[a-z]{1,6}`), rapid.ID).Draw(t, "names")
		for added := 0; added < len(names); {
			var entries []Entry
			for range rapid.IntRange(1, len(names)-added).Draw(t, "count") {
				entries = append(entries, Entry{Name: HashName([]byte(names[added])), EndedAt: int64(added)})
				added++
			}
			index.Add(entries)
			require.Len(t, index.Entries, added)
			for i, name := range names {
				if e := index.Find([]byte(name)); i < added {
					require.Equal(t, &Entry{Name: HashName([]byte(name)), EndedAt: int64(i)}, e)
				} else {
					require.Nil(t, e)
				}
			}
		}
	})
}
