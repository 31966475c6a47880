// Package ledgertest fills ledgers for tests and benchmarks, without the store's flushes.
package ledgertest

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Exited returns a run of this boot in namespace "default" that took a second.
func Exited(t testing.TB, id string, code uint32, at time.Time) ledgerfile.Record {
	boot, err := ledgerfile.BootID()
	require.NoError(t, err)
	at = at.UTC()
	return ledgerfile.Record{
		Namespace: "default", ID: id, RunID: HexID(id, at)[:32], BootID: boot, Pid: 4242,
		CreatedAt: at.Add(-2 * time.Second), StartedAt: at.Add(-time.Second), ExitedAt: at,
		ExitCode: &code, Source: ledgerfile.SourceWait,
	}
}

// Unfinished returns r as it was before it ended.
func Unfinished(r ledgerfile.Record) ledgerfile.Record {
	r.ExitedAt, r.ExitCode, r.Source = time.Time{}, nil, ""
	return r
}

// HexID returns an ID like nerdctl's that depends on seed alone.
func HexID(seed ...any) string { return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, seed...))) }

// Put writes a released run into a ledger directory, and returns its record's path.
func Put(t testing.TB, dir string, r ledgerfile.Record) string {
	data, err := ledgerfile.Encode(r)
	require.NoError(t, err)
	path := ledgerfile.Dir(dir).Record(ledgerfile.KeyOf(r))
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, data, 0o600))
	if r.Name != "" {
		link := ledgerfile.Dir(dir).NameLink(ledgerfile.KeyOf(r), r.Name)
		require.NoError(t, os.MkdirAll(filepath.Dir(link), 0o700))
		require.NoError(t, os.Link(path, link))
	}
	return path
}

// Fill puts n runs that ended a second apart, up to now. Run i has ID HexID(i) and the name job-i.
func Fill(t testing.TB, dir string, n int) {
	now := time.Now()
	for i := range n {
		r := Exited(t, HexID(i), uint32(i%256), now.Add(time.Duration(i-n)*time.Second))
		r.Name, r.Bundle = fmt.Sprint("job-", i), "/run/containerd/io.containerd.runtime.v2.task/default/"+r.ID
		Put(t, dir, r)
	}
}
