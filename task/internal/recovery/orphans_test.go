package recovery

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

func TestWorkDirectoryIsMatchedWithTheRunThatFollowedIt(t *testing.T) {
	const ms, none = time.Millisecond, time.Duration(-1)
	made := time.Unix(1_700_000_000, 0)
	for name, c := range map[string]struct {
		created []time.Duration
		want    time.Duration
	}{
		"the last of several":            {[]time.Duration{-time.Hour, 20 * ms, -50 * ms}, 20 * ms},
		"another shim's":                 {[]time.Duration{-50 * ms}, none},
		"another shim's, clock far back": {[]time.Duration{time.Hour}, none},
		"the clock was set back":         {[]time.Duration{time.Minute, 20 * ms, 2 * time.Minute}, 20 * ms},
		"two in one whole second":        {[]time.Duration{100 * ms, 700 * ms, 400 * ms}, 700 * ms},
	} {
		got := none
		var best *ledgerfile.Record
		for _, delay := range c.created {
			if r := (&ledgerfile.Record{CreatedAt: made.Add(delay)}); followsSooner(made, r, best) {
				best, got = r, delay
			}
		}
		assert.Equal(t, c.want, got, name)
	}
}

func TestHeldRunOutranksTheWorkDirectoryOfItsPredecessor(t *testing.T) {
	workDir, root := t.TempDir(), t.TempDir()
	dir := ledgerfile.DefaultDir(root)
	made, err := birth(workDir)
	require.NoError(t, err)
	write := func(path string, data []byte) {
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, data, 0o600))
	}
	add := func(digit, boot string, delay time.Duration, held bool) string {
		r := ledgerfile.Record{Namespace: "default", ID: "job", RunID: strings.Repeat(digit, 32), BootID: boot, CreatedAt: made.Add(delay)}
		data, err := ledgerfile.Encode(r)
		require.NoError(t, err)
		write(dir.Record(ledgerfile.KeyOf(r)), data)
		if held {
			write(dir.Hold(ledgerfile.KeyOf(r)), nil)
		}
		return r.RunID
	}
	matched := func() string {
		runs, err := newRunIndex(root, func(problem error) { t.Error(problem) })
		require.NoError(t, err)
		record, err := runs.lastTask(container{containerName: containerName{"default", "job"}}, workDir, false)
		require.NoError(t, err)
		require.NotNil(t, record)
		return record.RunID
	}

	first := add("1", "last boot", 20*time.Millisecond, false)
	add("2", "last boot", 2*time.Second, false)
	add("3", "an earlier boot with a fast clock", time.Hour, true)
	assert.Equal(t, first, matched())

	successor := add("4", "last boot", 3*time.Second, true)
	assert.Equal(t, successor, matched())
}
