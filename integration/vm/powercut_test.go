//go:build vm

package vm

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/vm/internal/churn"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func TestPowerCuts(t *testing.T) {
	cuts := 20
	if testing.Short() {
		cuts = 1
	}
	m := newMachine(t)
	h := newHistory()
	for cut := range cuts {
		m.cutPowerUnderLoad(h, cut)
		records := m.records()
		require.Empty(t, h.check(records), "after cut %d", cut+1)
		require.Contains(t, m.collectRecovered(records), churn.Survivor(fmt.Sprint("cut", cut)))
		t.Logf("the ledger is right after cut %d", cut+1)
	}

	// A server that starts goes over the records of earlier boots.
	m.sh(`launch last 'exit 42'`)
	assert.Equal(t, "42", m.remove("last"))
	m.requireNoShims()
	records := m.records()
	requireExit(t, 42, records["last"])
	delete(records, "last")
	require.Empty(t, h.check(records))

	lost := 0
	for _, r := range records {
		if r.Source == ledger.SourceReboot {
			lost++
		}
	}
	t.Logf("%d cuts, %d runs: %d exits told to the client, %d more in the ledger, %d runs marked lost, %d stalls logged",
		cuts, len(records), len(h.told), len(records)-len(h.told)-lost, lost, len(h.stalled))
}

func TestPowerCutsCatchAShimThatDoesNotFlush(t *testing.T) {
	notShort(t)
	m := newMachine(t)
	defer discardGuest()
	m.sh(`mv /usr/local/libexec/unflushed/* /usr/local/bin/`)
	h := newHistory()
	// An unflushed exit can be lucky, and reach the disk with something else.
	for cut := range 5 {
		m.cutPowerUnderLoad(h, cut)
		if faults := strings.Join(h.check(m.records()), "\n"); faults != "" {
			t.Logf("cut %d shows:\n%s", cut+1, faults)
			assert.Contains(t, faults, "the client was told")
			return
		}
	}
	t.Error("no exit was lost, so TestPowerCuts does not show that the flush works")
}

// cutPowerUnderLoad runs containers, cuts the power while they exit, and boots again.
func (m *machine) cutPowerUnderLoad(h *history, cut int) {
	m.t.Helper()
	prefix := fmt.Sprint("cut", cut)
	h.survivors[churn.Survivor(prefix)] = true
	// What earlier scripts wrote is not under test.
	require.NoError(m.t, m.start("sync; SANDBOX_TEST_RUNTIME=$RUNTIME probe churn $CONTAINERD_NAMESPACE "+prefix, patience))
	for exits := len(h.told) + 2 + rand.N(4); len(h.told) < exits; {
		line, err := m.ReadLine()
		require.NoError(m.t, err)
		require.NoError(m.t, h.add(line), line)
	}
	// The moment just after an exit is the hardest, so every other cut falls there.
	if cut%2 == 1 {
		time.Sleep(rand.N(3 * time.Second))
	}
	for line := range strings.Lines(m.CutPower()) {
		if strings.HasSuffix(line, "\n") {
			require.NoError(m.t, h.add(line), line)
		}
	}
	m.boot()
}

// A history is what the world outside the guest knows of its containers.
type history struct {
	pids      map[string]uint32
	told      map[string]harness.Exit
	stalled   map[string]bool
	survivors map[string]bool
	// settled has the authoritative records that an earlier boot showed.
	settled map[string]ledger.Record
}

func newHistory() *history {
	return &history{map[string]uint32{}, map[string]harness.Exit{}, map[string]bool{}, map[string]bool{}, map[string]ledger.Record{}}
}

func (h *history) add(line string) error {
	var report churn.Report
	if err := json.Unmarshal([]byte(line), &report); err != nil {
		return err
	}
	h.pids[report.ID] = report.Pid
	if report.Exit != nil {
		h.told[report.ID] = harness.NewExit(report.Exit.Code, report.Exit.At)
	}
	if report.Stalled {
		h.stalled[report.ID] = true
	}
	return nil
}

// check lists the ways in which the ledger, read after a power cut, departs from the history.
func (h *history) check(records map[string]ledger.Record) (faults []string) {
	fault := func(id, format string, args ...any) {
		record, _ := json.Marshal(records[id])
		faults = append(faults, fmt.Sprintf("%s: %s; the ledger has %s", id, fmt.Sprintf(format, args...), record))
	}
	for id := range h.pids {
		if _, found := records[id]; !found {
			fault(id, "the task was created, but has no record")
		}
	}
	for id, exit := range h.told {
		r := records[id]
		if h.stalled[id] && !r.Authoritative() {
			continue
		}
		if !r.Authoritative() || r.ExitCode == nil || harness.NewExit(*r.ExitCode, r.ExitedAt) != exit || r.Pid != h.pids[id] {
			fault(id, "the client was told %v of pid %d", exit, h.pids[id])
		}
	}
	for id, earlier := range h.settled {
		if !assert.ObjectsAreEqual(earlier, records[id]) {
			fault(id, "an earlier boot showed %+v", earlier)
		}
	}
	for id, r := range records {
		switch {
		case r.ExitedAt.IsZero():
			fault(id, "the run has no end")
		case r.Source == ledger.SourceReboot && r.ExitCode == nil:
		case !r.Authoritative():
			fault(id, "the run is neither real nor lost in a reboot")
		case h.survivors[id]:
			fault(id, "the container never exited")
		case r.ExitCode == nil || *r.ExitCode != churn.ExitCode(id):
			fault(id, "the container exits with %d", churn.ExitCode(id))
		default:
			h.settled[id] = r
		}
	}
	return faults
}
