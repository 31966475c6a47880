package ledgerstore

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func newRun(t testing.TB, id string) ledger.Record {
	boot, err := ledgerfile.BootID()
	require.NoError(t, err)
	runID := make([]byte, 16)
	_, _ = rand.Read(runID)
	return ledger.Record{
		Namespace: "default", ID: id, RunID: hex.EncodeToString(runID), Name: "name-of-" + id,
		BootID: boot, CreatedAt: time.Now().UTC(),
	}
}

func started(r ledger.Record) ledger.Record {
	r.Pid, r.StartedAt = 4242, r.CreatedAt.Add(time.Millisecond)
	return r
}

func ended(r ledger.Record, code uint32, at time.Time) ledger.Record {
	r = started(r)
	r.ExitCode, r.ExitedAt, r.Source = &code, at.UTC(), ledger.SourceWait
	return r
}

func (s *Store) path(r ledger.Record) string { return s.dir.Record(ledgerfile.KeyOf(r)) }

func mustFinish(t testing.TB, s *Store, r ledger.Record) ledger.Record {
	t.Helper()
	stored, err := s.Finish(r)
	require.NoError(t, err)
	return stored
}

func mustGet(t testing.TB, s *Store, r ledger.Record) ledger.Record {
	t.Helper()
	stored, err := s.Get(r)
	require.NoError(t, err)
	return stored
}

func list(t testing.TB, s *Store, q ledger.Query) ledger.Listing {
	t.Helper()
	l, err := ledger.Open(string(s.dir))
	require.NoError(t, err)
	listing, err := l.List(q)
	require.NoError(t, err)
	return listing
}

func edit(t testing.TB, path, old, replacement string) {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Contains(t, string(data), old)
	require.NoError(t, os.WriteFile(path, bytes.Replace(data, []byte(old), []byte(replacement), 1), 0o600))
}

// filesIn lists everything below dir but directories and the sweep's notes.
func filesIn(t testing.TB, dir string) (files []string) {
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && entry.Name() != "sweep" && entry.Name() != "forgotten" && filepath.Base(filepath.Dir(path)) != "index" {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func TestLifeOfARunWithEveryCallRepeated(t *testing.T) {
	s := New(filepath.Join(t.TempDir(), "not", "yet"))
	r := newRun(t, "job")
	_, err := s.Get(r)
	require.ErrorIs(t, err, fs.ErrNotExist)
	for range 2 {
		require.NoError(t, s.Reserve(r))
		assert.Equal(t, r, mustGet(t, s, r))
	}
	for range 2 {
		require.NoError(t, s.Update(started(r)))
		assert.Equal(t, started(r), mustGet(t, s, r))
	}
	first := ended(r, 42, time.Now())
	assert.Equal(t, first, mustFinish(t, s, first))
	assert.Equal(t, first, mustFinish(t, s, ended(r, 1, time.Now())))
	require.NoError(t, s.Reserve(r))
	require.NoError(t, s.Update(started(r)))

	held, err := s.Held()
	require.NoError(t, err)
	assert.Equal(t, []ledger.Record{first}, held)
	for range 2 {
		require.NoError(t, s.Release(r))
	}
	held, err = s.Held()
	require.NoError(t, err)
	assert.Empty(t, held)
	assert.Equal(t, ledger.Listing{Records: []ledger.Record{first}}, list(t, s, ledger.Query{}))
}

func TestFinishRepeatsOnlyAFlushThatItHasNotSeenSucceed(t *testing.T) {
	s := New(t.TempDir())
	r := newRun(t, "job")
	require.NoError(t, s.Reserve(r))
	r = ended(r, 42, time.Now())
	writesAgain := func() bool {
		long := time.Unix(1, 0)
		require.NoError(t, os.Chtimes(s.path(r), long, long))
		assert.Equal(t, r, mustFinish(t, s, r))
		info, err := os.Stat(s.path(r))
		require.NoError(t, err)
		return !info.ModTime().Equal(long)
	}
	mustFinish(t, s, r)
	assert.False(t, writesAgain())
	flushedExits.Delete(s.path(r)) // as in the next process
	assert.True(t, writesAgain())
	assert.False(t, writesAgain())
}

func TestDiscardLeavesNothing(t *testing.T) {
	s, r := New(t.TempDir()), newRun(t, "job")
	require.NoError(t, s.Reserve(r))
	for range 2 {
		require.NoError(t, s.Discard(ledger.Record{Namespace: r.Namespace, ID: r.ID, RunID: r.RunID}))
	}
	assert.Empty(t, filesIn(t, string(s.dir)))
}

func TestUnwritableLedgerIsNamed(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	s, r := New(file+"/ledger"), newRun(t, "job")
	err := s.Reserve(r)
	require.ErrorContains(t, err, file)
	require.ErrorContains(t, err, "not a directory")
	require.NoError(t, s.Discard(r))
}

func TestKeysCannotLeaveTheLedger(t *testing.T) {
	outer := t.TempDir()
	s := New(filepath.Join(outer, "a", "b", "ledger"))
	for _, bad := range []string{"", ".", "..", "../../x", "/abs", "a/b", "a@b", "a\x00", strings.Repeat("a", 300), strings.Repeat("../", 10) + "ab"} {
		for field := range 3 {
			r := ended(newRun(t, "job"), 0, time.Now())
			*[]*string{&r.Namespace, &r.ID, &r.RunID}[field] = bad
			_, finishErr := s.Finish(r)
			_, getErr := s.Get(r)
			for _, err := range []error{s.Reserve(r), s.Update(r), finishErr, getErr, s.Release(r), s.Discard(r)} {
				require.ErrorContains(t, err, "invalid", "%q in field %d", bad, field)
			}
		}
	}
	assert.NoDirExists(t, filepath.Join(outer, "a"))
}

func TestLongFieldsDoNotFailFinish(t *testing.T) {
	s, r := New(t.TempDir()), newRun(t, strings.Repeat("i", 76))
	r.Namespace, r.Name, r.Bundle = strings.Repeat("n", 76), strings.Repeat("../\x1b\xff", 1e4), strings.Repeat("/dir", 1e4)
	require.NoError(t, s.Reserve(r))
	assert.EqualValues(t, 7, *mustFinish(t, s, ended(r, 7, time.Now())).ExitCode)
	assert.Len(t, list(t, s, ledger.Query{Name: r.Name}).Records, 1)
}

func TestFinishRefusesAnIncompleteExit(t *testing.T) {
	s, r := New(t.TempDir()), newRun(t, "job")
	require.NoError(t, s.Reserve(r))
	noCode := ended(r, 0, time.Now())
	noCode.ExitCode = nil
	for want, bad := range map[string]ledger.Record{"no source": r, "no time": ended(r, 0, time.Time{}), "no code": noCode} {
		_, err := s.Finish(bad)
		require.ErrorContains(t, err, want)
	}
	assert.Equal(t, r, mustGet(t, s, r))
}

func TestFinishMakesUpForALostRecord(t *testing.T) {
	for name, harm := range map[string]func(t *testing.T, s *Store, path string){
		"missing":   func(t *testing.T, _ *Store, path string) { require.NoError(t, os.Remove(path)) },
		"no ledger": func(t *testing.T, s *Store, _ string) { require.NoError(t, os.RemoveAll(string(s.dir))) },
		"empty":     func(t *testing.T, _ *Store, path string) { require.NoError(t, os.Truncate(path, 0)) },
		"corrupt":   func(t *testing.T, _ *Store, path string) { edit(t, path, "job", "jab") },
		"torn": func(t *testing.T, _ *Store, path string) {
			edit(t, path, "\n"+strings.Repeat("-", 100), "\nended   12"+strings.Repeat("-", 90))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, r := New(t.TempDir()), newRun(t, "job")
			require.NoError(t, s.Reserve(r))
			harm(t, s, s.path(r))
			want := ended(r, 42, time.Now())
			assert.Equal(t, want, mustFinish(t, s, want))
			assert.Equal(t, ledger.Listing{Records: []ledger.Record{want}}, list(t, s, ledger.Query{Name: r.Name}))
		})
	}
}

func TestRedirectKeepsEarlierPlacesFindable(t *testing.T) {
	root := t.TempDir()
	home := string(ledgerfile.DefaultDir(root))
	first, second := t.TempDir(), t.TempDir()
	var want []ledger.Record
	for _, dir := range []string{home, first, second, first + "/", home} {
		r := newRun(t, "job")
		require.NoError(t, Redirect(home, dir))
		require.NoError(t, New(dir).Reserve(r))
		want = append(want, r)
	}
	alias := filepath.Join(t.TempDir(), "alias")
	require.NoError(t, os.Symlink(first, alias))
	require.NoError(t, Redirect(home, alias))
	require.NoError(t, Redirect(home, filepath.Join(root, "removed")))
	require.ErrorContains(t, Redirect(home, "relative"), "absolute")

	l, err := ledger.OpenRoot(root)
	require.NoError(t, err)
	listing, err := l.List(ledger.Query{ID: "job"})
	require.NoError(t, err)
	assert.Equal(t, want, listing.Records)
}

func BenchmarkLifeOfARun(b *testing.B) {
	s := New(b.TempDir())
	for b.Loop() {
		r := newRun(b, "job")
		require.NoError(b, s.Reserve(r))
		require.NoError(b, s.Update(started(r)))
		mustFinish(b, s, ended(r, 0, time.Now()))
		require.NoError(b, s.Release(r))
	}
}
