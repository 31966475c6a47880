package ledger_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func list(t testing.TB, dir string, q ledger.Query) ledger.Listing {
	t.Helper()
	l, err := ledger.Open(dir)
	require.NoError(t, err)
	listing, err := l.List(q)
	require.NoError(t, err)
	return listing
}

func TestQueries(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	first := ledgertest.Exited(t, "web", 1, now.Add(-5*time.Hour))
	other := ledgertest.Exited(t, "web", 0, now.Add(-4*time.Hour))
	other.Namespace = "other"
	named := ledgertest.Exited(t, "web2", 0, now.Add(-3*time.Hour))
	named.Name = "front"
	lost := ledgertest.Exited(t, "db", 0, now.Add(-2*time.Hour))
	lost.Source = ledger.SourceShimLost
	running := ledgertest.Unfinished(ledgertest.Exited(t, "web", 0, now.Add(-9*time.Hour)))
	all := []ledger.Record{running, first, other, named, lost}
	for _, r := range all {
		ledgertest.Put(t, dir, r)
	}

	for name, c := range map[string]struct {
		query ledger.Query
		want  []ledger.Record
	}{
		"all":          {ledger.Query{}, all},
		"namespace":    {ledger.Query{Namespace: "other"}, []ledger.Record{other}},
		"ID":           {ledger.Query{Namespace: "default", ID: "web"}, []ledger.Record{running, first}},
		"prefix":       {ledger.Query{IDPrefix: "we"}, all[:4]},
		"name":         {ledger.Query{Name: "front"}, []ledger.Record{named}},
		"ID and name":  {ledger.Query{ID: "web", Name: "front"}, nil},
		"since":        {ledger.Query{Since: named.ExitedAt}, []ledger.Record{running, named, lost}},
		"failed":       {ledger.Query{Failed: true}, []ledger.Record{first, lost}},
		"path for ID":  {ledger.Query{ID: "../../other/web"}, nil},
		"file name":    {ledger.Query{IDPrefix: "web@"}, nil},
		"no namespace": {ledger.Query{Namespace: "none"}, nil},
	} {
		listing := list(t, dir, c.query)
		assert.Equal(t, c.want, append([]ledger.Record(nil), listing.Records...), name)
		assert.Empty(t, listing.Problems, name)
	}

	l, err := ledger.Open(dir)
	require.NoError(t, err)
	_, err = l.List(ledger.Query{Namespace: "../runs/other"})
	require.ErrorContains(t, err, "invalid namespace")
	usage, err := l.Usage()
	require.NoError(t, err)
	assert.Equal(t, []string{dir}, usage.Dirs)
	assert.Equal(t, len(all), usage.Runs)
	assert.Positive(t, usage.Bytes)
}

func TestRootMustExistButItsLedgerNeedNot(t *testing.T) {
	root := t.TempDir()
	_, err := ledger.OpenRoot(filepath.Join(root, "typo"))
	require.ErrorIs(t, err, fs.ErrNotExist)

	l, err := ledger.OpenRoot(root)
	require.NoError(t, err)
	listing, err := l.List(ledger.Query{})
	require.NoError(t, err)
	assert.Empty(t, listing.Records)
	ledgertest.Fill(t, filepath.Join(root, "io.containerd.sandbox.v2"), 1)
	listing, err = l.List(ledger.Query{})
	require.NoError(t, err)
	assert.Len(t, listing.Records, 1)
}

// Nodes have ledgers like this one. Never change it: every version must read it.
func TestGoldenFormat1(t *testing.T) {
	const dir = "testdata/format1"
	at := func(second int) time.Time { return time.Date(2026, 3, 1, 12, 0, second, 123456789, time.UTC) }
	run := func(n int, id string) ledger.Record {
		return ledger.Record{
			Namespace: "default", ID: id, RunID: "0123456789abcdef0123456789abcde" + string(rune('0'+n)),
			Bundle: "/run/containerd/io.containerd.runtime.v2.task/default/" + id,
			BootID: "6f1d0c52-8a0e-4c1b-9d57-2f3b7a9e4c10", Pid: 4242, CreatedAt: at(n), StartedAt: at(10),
		}
	}
	exited, oom, lost, running, torn := run(0, "exited"), run(1, "oom"), run(2, "lost"), run(3, "running"), run(4, "torn")
	exited.Name, exited.ExitedAt, exited.ExitCode, exited.Source = "web", at(20), new(uint32(42)), ledger.SourceWait
	exited.CPUTime, exited.PeakMemory = 1500*time.Millisecond, 8<<20
	oom.ExitedAt, oom.ExitCode, oom.Source = at(20), new(uint32(137)), ledger.SourceWait
	oom.Signal, oom.OOMKilled, oom.OOMKills = 9, true, 2
	lost.ExitedAt, lost.Source = at(20), ledger.SourceShimLost

	listing := list(t, dir, ledger.Query{})
	require.Len(t, listing.Records, 5)
	for i, r := range map[int]*ledger.Record{3: &running, 4: &torn} {
		require.False(t, listing.Records[i].ExitedAt.Before(r.StartedAt))
		r.ExitedAt, r.Source = listing.Records[i].ExitedAt, ledger.SourceReboot
	}
	assert.Equal(t, []ledger.Record{exited, oom, lost, running, torn}, listing.Records)
	require.Len(t, listing.Problems, 1)
	require.ErrorIs(t, listing.Problems[0], ledger.ErrTorn)
	assert.Equal(t, []ledger.Record{exited}, list(t, dir, ledger.Query{Name: "web"}).Records)
	assert.Equal(t, []ledger.Record{oom}, list(t, dir, ledger.Query{ID: "oom"}).Records)
}

func TestUnreadableRecordIsNamedAndSparesTheOthers(t *testing.T) {
	dir := t.TempDir()
	good, bad := ledgertest.Exited(t, "good", 1, time.Now()), ledgertest.Exited(t, "bad", 1, time.Now())
	ledgertest.Put(t, dir, good)
	path := ledgertest.Put(t, dir, bad)
	require.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(path), "notes.txt"), nil, 0o600))
	for content, want := range map[string]error{"": ledger.ErrDamaged, "sandboxshim-ledger 2\n": ledger.ErrNewerFormat} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		listing := list(t, dir, ledger.Query{Failed: true})
		assert.Equal(t, []ledger.Record{good}, listing.Records)
		require.Len(t, listing.Problems, 1)
		require.ErrorIs(t, listing.Problems[0], want)
		require.ErrorContains(t, listing.Problems[0], path)
		assert.Equal(t, bad.RunID, listing.Problems[0].RunID)
		assert.Empty(t, list(t, dir, ledger.Query{ID: "good"}).Problems)
	}
}

func BenchmarkList(b *testing.B) {
	const size = 50_000
	dir := b.TempDir()
	ledgertest.Fill(b, dir, size)
	for _, c := range []struct {
		name  string
		query ledger.Query
		want  int
	}{
		{"ID", ledger.Query{ID: ledgertest.HexID(777)}, 1},
		{"name", ledger.Query{Name: "job-777"}, 1},
		{"prefix", ledger.Query{IDPrefix: ledgertest.HexID(777)[:12]}, 1},
		{"all", ledger.Query{}, size},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				require.Equal(b, c.want, len(list(b, dir, c.query).Records))
			}
		})
	}
}
