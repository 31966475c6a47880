package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

func TestFindingACrashLoopsLastRunReadsFewRecords(t *testing.T) {
	dir, id := t.TempDir(), ledgertest.HexID("web")
	var runs []ledgerfile.Record
	for i := range 50 {
		r := ledgertest.Exited(t, id, 1, time.Now())
		r.Name, r.BootNumber, r.CreatedUptime = "web", 1, time.Duration(i+1)
		if i < 3 {
			r.Name = "before-a-rename"
		}
		ledgertest.Put(t, dir, r)
		runs = append(runs, r)
	}
	require.Empty(t, ledgerstore.New(dir).Maintain(ledgerstore.Retention{}))

	for reference, want := range map[string]struct{ last, reads int }{
		id: {49, 1}, id[:12]: {49, 1}, "web": {49, 1}, "before-a-rename": {2, 3},
	} {
		query, found, err := findRuns(ledgerfile.Dir(dir), lookup{runs[0].Namespace, true}, reference)
		require.NoError(t, err)
		require.Equal(t, want.reads, len(found), reference)
		require.Equal(t, runs[want.last].RunID, found[len(found)-1].RunID, reference)
		require.False(t, query.Latest, "exits lists every run with this query")
	}
}
