package ledgerstore

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func TestCrashLoopDoesNotEraseOtherHistory(t *testing.T) {
	for name, loop := range map[string]func(r *ledger.Record, attempt uint32){
		"one ID":   func(r *ledger.Record, _ uint32) { r.ID = "loop" },
		"one name": func(r *ledger.Record, _ uint32) { r.Name = "loop" },
		"a pod's container": func(r *ledger.Record, attempt uint32) {
			r.Identity = ledger.Identity{PodNamespace: "shop", PodName: "web", ContainerName: "app", Attempt: &attempt}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, now := New(t.TempDir()), time.Now()
			job, sidecar := ledgertest.Exited(t, "job", 0, now.Add(-3*time.Hour)), ledgertest.Exited(t, "sidecar", 0, now.Add(-2*time.Hour))
			sidecar.Identity = ledger.Identity{PodNamespace: "shop", PodName: "web", ContainerName: "sidecar"}
			all := []ledger.Record{job, sidecar}
			for attempt := range uint32(55) {
				r := ledgertest.Exited(t, fmt.Sprint("run-", attempt), 1, now.Add(time.Duration(attempt)*time.Second-time.Hour))
				loop(&r, attempt)
				all = append(all, r)
			}
			for _, r := range all {
				ledgertest.Put(t, string(s.dir), r)
			}
			require.Empty(t, s.Maintain(Retention{MaxRuns: 50}))
			assert.Equal(t, append(all[:2:2], all[2+7:]...), list(t, s, ledger.Query{}).Records)
		})
	}
}

func TestStartFailureIsListedOnlyOnRequestAndExpires(t *testing.T) {
	s, r := New(t.TempDir()), newRun(t, "job")
	r.Pid, r.StartError = 0, "no such program"
	for range 2 {
		require.NoError(t, s.NoteStartFailure(r, time.Now().Add(-time.Hour)))
	}
	assert.Empty(t, list(t, s, ledger.Query{}).Records)
	failures := list(t, s, ledger.Query{StartFailures: true}).Records
	require.Len(t, failures, 1)
	assert.Equal(t, []any{ledger.SourceStartFailed, "no such program"}, []any{failures[0].Source, failures[0].StartError})

	require.Empty(t, s.Maintain(Retention{MaxAge: time.Minute}))
	assert.Empty(t, filesIn(t, string(s.dir)))
}
