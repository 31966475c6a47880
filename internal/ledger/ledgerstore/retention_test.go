package ledgerstore

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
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

// A history is a ledger that is filled with runs a minute apart.
type history struct {
	*testing.T
	store *Store
	at    time.Time
}

func newHistory(t *testing.T) *history {
	return &history{t, New(t.TempDir()), time.Now().Add(-24 * time.Hour)}
}

func (h *history) run(id string, code uint32, changes ...func(*ledger.Record)) ledger.Record {
	h.at = h.at.Add(time.Minute)
	r := ledgertest.Exited(h, id, code, h.at)
	for _, change := range changes {
		change(&r)
	}
	ledgertest.Put(h, string(h.store.dir), r)
	return r
}

// runs gives each run its own ID if the pattern has %d.
func (h *history) runs(n int, pattern string, code uint32) (runs []ledger.Record) {
	for i := range n {
		runs = append(runs, h.run(strings.ReplaceAll(pattern, "%d", fmt.Sprint(i)), code))
	}
	return runs
}

func (h *history) requireKept(limit int, want ...[]ledger.Record) {
	h.Helper()
	require.Empty(h, h.store.Maintain(Retention{MaxRuns: limit}))
	describe := func(runs []ledger.Record) (lines []string) {
		for _, r := range runs {
			lines = append(lines, fmt.Sprint(r.ID, " ", r.CreatedAt.Format(time.TimeOnly)))
		}
		return lines
	}
	require.Equal(h, describe(slices.Concat(want...)), describe(list(h, h.store, ledger.Query{}).Records))
}

func TestRecentFailuresOutlastOlderSuccesses(t *testing.T) {
	h := newHistory(t)
	jobs, failures, success := h.runs(20, "job-%d", 0), h.runs(4, "web", 1), h.runs(1, "web", 0)
	h.requireKept(20, jobs[5:], failures, success)

	// They are not kept for ever.
	later := h.runs(18, "later-%d", 0)
	h.requireKept(20, failures[3:], success, later)
}

func TestFailuresOutlastTheirWorkloadsLaterSuccessesButNotTheLast(t *testing.T) {
	h := newHistory(t)
	jobs, failure, successes := h.runs(20, "job-%d", 0), h.runs(1, "cron", 1), h.runs(30, "cron", 0)
	h.requireKept(20, jobs[2:], failure, successes[29:])
}

func TestTheNewestFailuresStayIfNotEveryWorkloadCanKeepOne(t *testing.T) {
	h := newHistory(t)
	h.runs(20, "job-%d", 0)
	var recent []ledger.Record
	for i := range 11 {
		recent = append(recent, h.run(fmt.Sprint("web-", i), 1), h.run(fmt.Sprint("web-", i), 0))
	}
	h.requireKept(20, recent[2:])
}

func TestCrashLoopsDisplaceFewOtherWorkloads(t *testing.T) {
	h := newHistory(t)
	jobs, loop := h.runs(20, "job-%d", 0), h.runs(200, "loop", 1)
	h.requireKept(20, jobs[6:], loop[194:])

	h = newHistory(t)
	want := [][]ledger.Record{h.runs(20, "job-%d", 0)[15:]}
	for i := range 5 {
		want = append(want, h.runs(20, fmt.Sprint("loop-", i), 1)[17:])
	}
	h.requireKept(20, want...)
}

// If the failure stayed alone, it would pass for the result of a container that has since been renamed.
func TestFailureDoesNotOutlastItsContainersLastRun(t *testing.T) {
	h, named := newHistory(t), func(r *ledger.Record) { r.Name = "web" }
	jobs := h.runs(10, "job-%d", 0)
	h.requireKept(10, jobs[3:], []ledger.Record{h.run("old", 1, named), h.run("old", 0, named), h.run("new", 0, named)})
}

func TestStoppedRunIsKeptAsAFailureOnlyIfItWasRestarted(t *testing.T) {
	stoppedIn := func(pod string) func(*ledger.Record) {
		return func(r *ledger.Record) {
			r.Identity = ledger.Identity{PodNamespace: "shop", PodName: pod, PodUID: pod, Owner: "web", ContainerName: "app"}
			r.Stop, r.StopSignal = ledger.StopRequested, 15
		}
	}
	h := newHistory(t)
	jobs := h.runs(10, "job-%d", 0)
	web := []ledger.Record{h.run("probed", 0, stoppedIn("a")), h.run("next", 143, stoppedIn("a")), h.run("probed-too", 0, stoppedIn("b"))}
	h.run("deleted", 143, stoppedIn("c"))
	web = append(web, h.run("last", 143, stoppedIn("d")))
	running := ledgertest.Unfinished(ledgertest.Exited(t, "running", 0, time.Now()))
	stoppedIn("b")(&running)
	require.NoError(t, h.store.Reserve(running))
	h.requireKept(10, jobs[4:], web, []ledger.Record{running})
}

func TestRestartsAfterASuccessDoNotDisplaceAFailure(t *testing.T) {
	inPod := func(r *ledger.Record) {
		r.Identity, r.Stop = ledger.Identity{PodNamespace: "shop", PodName: "web", ContainerName: "app"}, ledger.StopNone
	}
	h := newHistory(t)
	jobs, web := h.runs(20, "job-%d", 0), []ledger.Record{h.run("crashed", 1, inPod)}
	for i := range 10 {
		h.run(fmt.Sprint("completed-", i), 0, inPod)
	}
	h.requireKept(20, jobs[2:], append(web, h.run("last", 0, inPod)))
}

// Otherwise a reader, or a crash, in the middle of a sweep would take an earlier run for the container's result.
func TestSweepRemovesTheRunsOfAnIDInOrder(t *testing.T) {
	h := newHistory(t)
	runs := h.runs(20, "job", 0)
	require.Empty(t, h.store.Maintain(Retention{MaxAge: time.Minute, Spare: func(_, runID string) bool {
		require.Equal(t, runs[0].RunID, runID)
		runs = runs[1:]
		return false
	}}))
	assert.Empty(t, runs)
}

// replica makes a run one of a pod of Deployment web, created so long after an earlier boot.
func replica(pod string, created time.Duration) func(*ledger.Record) {
	return func(r *ledger.Record) {
		r.Identity = ledger.Identity{PodNamespace: "shop", PodName: pod, PodUID: pod, Owner: "web", ContainerName: "app"}
		r.BootID, r.BootNumber, r.CreatedUptime = "earlier", 1, created
	}
}

func TestAReplicaDoesNotRenewTheRunsOfItsSiblings(t *testing.T) {
	for _, keep := range []Retention{{MaxRuns: 1}, {MaxAge: 20 * time.Hour}} {
		h := newHistory(t)
		for i := range 10 {
			h.run(fmt.Sprint("loop-", i), 1, replica("b", time.Hour+time.Duration(i)*time.Minute))
		}
		h.at = h.at.Add(8 * time.Hour)
		longLived := h.run("long-lived", 137, replica("a", time.Minute))
		require.Empty(t, h.store.Maintain(keep))
		assert.Equal(t, []ledger.Record{longLived}, list(t, h.store, ledger.Query{}).Records, "%+v", keep)
	}
}

func TestLastRunOutlastsEarlierOnesWhenTheClockGoesBack(t *testing.T) {
	for name, change := range map[string]func(*ledger.Record){
		"a pod's container": func(*ledger.Record) {},
		"one name":          func(r *ledger.Record) { r.Identity, r.Name = ledger.Identity{}, "web" },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHistory(t)
			h.run("first", 0, replica("a", time.Minute), change)
			h.at = h.at.Add(-time.Hour)
			h.requireKept(1, []ledger.Record{h.run("last", 0, replica("a", time.Hour), change)})
		})
	}
}
