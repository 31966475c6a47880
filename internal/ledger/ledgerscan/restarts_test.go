package ledgerscan

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

// stoppedAttempt is a run of container app in pod web that exited 0 when it was told to stop.
func stoppedAttempt(t *testing.T, id string, number uint32, age time.Duration) ledgerfile.Record {
	r := ledgertest.Exited(t, id, 0, time.Now().Add(-age))
	r.Identity = ledgerfile.Identity{PodNamespace: "shop", PodName: "web", PodUID: "u1", ContainerName: "app", Attempt: &number}
	r.Stop, r.StopSignal = ledgerfile.StopRequested, 15
	return r
}

func reasonsOfNewExits(t *testing.T, reader *Reader, filter Filter) (reasons []string) {
	for run, err := range reader.Exits(filter) {
		require.NoError(t, err)
		reasons = append(reasons, run.ID+" "+ledgerfile.ReasonOf(*run).String())
	}
	return reasons
}

func restartReader(t *testing.T, dir string, query Query) *Reader {
	query.Restarts = true
	reader, err := New(ledgerfile.Dir(dir), query, func(_ ledgerfile.Key, _ string, err error) { t.Error(err) })
	require.NoError(t, err)
	return reader
}

func TestOnlyTheSameContainersNextAttemptIsARestart(t *testing.T) {
	type record = *ledgerfile.Record
	for name, c := range map[string]struct {
		next      func(record)
		restarted bool
	}{
		"it has ended":               {func(record) {}, true},
		"it runs":                    {func(r record) { *r = ledgertest.Unfinished(*r) }, true},
		"its number is unknown":      {func(r record) { r.Attempt = nil }, true},
		"a new pod of that name":     {func(r record) { r.PodUID = "u2" }, false},
		"another container":          {func(r record) { r.ContainerName = "sidecar" }, false},
		"after a reboot":             {func(r record) { r.BootID = "later" }, false},
		"a static pod that was back": {func(r record) { r.Attempt = new(uint32(0)) }, false},
	} {
		dir, next := t.TempDir(), stoppedAttempt(t, "next", 1, time.Minute)
		c.next(&next)
		ledgertest.Put(t, dir, stoppedAttempt(t, "first", 0, 48*time.Hour))
		ledgertest.Put(t, dir, next)

		failed := reasonsOfNewExits(t, restartReader(t, dir, Query{}), Filter{Failed: true})
		byID, err := restartReader(t, dir, Query{ID: "first"}).All(Filter{})
		require.NoError(t, err)
		if assert.Equal(t, c.restarted, byID[0].Restarted, name); c.restarted {
			assert.Equal(t, []string{"first restarted"}, failed, name)
		} else {
			assert.Empty(t, failed, name)
		}
	}
}

// A static pod keeps its UID, so its attempts of before and after a removal are those of one container.
func TestAStaticPodsLaterAttemptsChangeNoEarlierReason(t *testing.T) {
	for want, numbers := range map[string][]uint32{
		"0 restarted, 1 stopped, 2 stopped": {0, 1, 0},
		"0 stopped, 1 restarted, 2 stopped": {0, 0, 1},
	} {
		dir := t.TempDir()
		for i, number := range numbers {
			ledgertest.Put(t, dir, stoppedAttempt(t, strconv.Itoa(i), number, time.Duration(10-i)*time.Minute))
		}
		assert.Equal(t, want, strings.Join(reasonsOfNewExits(t, restartReader(t, dir, Query{}), Filter{}), ", "))
	}
}

func TestAFollowerHearsOfARestartOnce(t *testing.T) {
	dir := t.TempDir()
	all, failures := restartReader(t, dir, Query{}), restartReader(t, dir, Query{})
	ledgertest.Put(t, dir, stoppedAttempt(t, "first", 0, time.Minute))
	assert.Equal(t, []string{"first stopped"}, reasonsOfNewExits(t, all, Filter{}))
	assert.Empty(t, reasonsOfNewExits(t, all, Filter{}))
	assert.Empty(t, reasonsOfNewExits(t, failures, Filter{Failed: true}))

	ledgertest.Put(t, dir, ledgertest.Unfinished(stoppedAttempt(t, "next", 1, 0)))
	for reader, filter := range map[*Reader]Filter{all: {}, failures: {Failed: true}} {
		assert.Equal(t, []string{"first restarted"}, reasonsOfNewExits(t, reader, filter))
		assert.Empty(t, reasonsOfNewExits(t, reader, filter))
	}
}

func TestAFollowerHearsOfARestartWhoseFirstReadFailed(t *testing.T) {
	dir, aside := t.TempDir(), filepath.Join(t.TempDir(), "record")
	ledgertest.Put(t, dir, stoppedAttempt(t, "first", 0, time.Minute))
	path := ledgertest.Put(t, dir, stoppedAttempt(t, "next", 1, 0))
	for i := range 20 { // A small shard gets no index.
		ledgertest.Put(t, dir, ledgertest.Exited(t, "next", 0, time.Now().Add(-time.Duration(i+1)*time.Hour)))
	}
	require.Empty(t, ledgerstore.New(dir).Maintain(ledgerstore.Retention{}))
	reader := restartReader(t, dir, Query{ID: "first"})

	require.NoError(t, os.Rename(path, aside))
	require.NoError(t, os.Symlink(aside, path))
	reader.report = func(ledgerfile.Key, string, error) {}
	assert.Equal(t, []string{"first stopped"}, reasonsOfNewExits(t, reader, Filter{}))
	require.NoError(t, os.Rename(aside, path))
	assert.Equal(t, []string{"first restarted"}, reasonsOfNewExits(t, reader, Filter{}))
}

func TestTailFindsARestartManyBatchesBack(t *testing.T) {
	dir := t.TempDir()
	ledgertest.Put(t, dir, stoppedAttempt(t, "first", 0, 300*time.Hour))
	ledgertest.Put(t, dir, stoppedAttempt(t, "next", 1, 299*time.Hour))
	for i := range 200 {
		other := stoppedAttempt(t, ledgertest.HexID(i), 0, time.Duration(i)*time.Hour)
		other.PodUID = other.ID
		ledgertest.Put(t, dir, other)
	}
	runs, err := restartReader(t, dir, Query{}).Tail(Filter{Failed: true}, 5)
	require.NoError(t, err)
	require.Len(t, runs, 1)
	assert.Equal(t, "first", runs[0].ID)
}
