package main

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func TestMetricsAreServedAndOutlastRetention(t *testing.T) {
	o := newOffline(t)
	lost := func(r *ledger.Record) { r.Source = ledger.SourceShimLost }
	o.put("a", 1, time.Hour, func(r *ledger.Record) { r.DuringOutage = true })
	o.put("b", 137, time.Hour, inPod("shop", "web", ""), lost)
	o.put("c", 137, time.Hour, inPod("shop", "web", "app"), lost)
	o.putStartFailure("d", "no such program")
	require.NoError(t, os.Truncate(o.put("damaged", 0, 0), 9))

	url := strings.TrimPrefix(o.start("metrics", "--listen", "127.0.0.1:0")(), "sandboxctl: serving ")
	check := func(gauges ...string) {
		t.Helper()
		response, err := http.Get(url)
		require.NoError(t, err)
		defer response.Body.Close()
		served, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		code, printed, stderr := o.run("metrics", "--root", o.root)
		require.Zero(t, code, stderr)
		assert.Equal(t, printed, string(served))
		for _, line := range append(gauges, `exits_total{reason="error"} 1`, `exits_total{reason="shim_lost"} 2`, `exits_total{reason="oom"} 0`,
			`exits_total{reason="start_failed"} 1`, "exits_during_outage_total 1", "lost_keepers_total 1") {
			assert.Contains(t, printed, "\nsandbox_shim_"+line+"\n")
		}
	}
	check("ledger_runs 5", `ledger_faults{kind="unreadable"} 1`)
	require.Len(t, ledgerstore.New(o.dir()).Maintain(ledgerstore.Retention{MaxAge: time.Minute}), 1)
	check("ledger_runs 1", `ledger_faults{kind="unreadable"} 0`, `ledger_faults{kind="set_aside"} 1`)
}

func TestMetricsLeaveOutWhatCannotBeRead(t *testing.T) {
	code, stdout, stderr := newOffline(t).run("metrics")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "--root")
	assert.Contains(t, stdout, `sandbox_shim_source_up{source="ledger"} 0`)
	assert.NotContains(t, stdout, "exits_total")
}

func TestAlertsAndDocsNameRealMetrics(t *testing.T) {
	_, printed, _ := newOffline(t).run("metrics", "--root", t.TempDir())
	rules, err := os.ReadFile("../../packaging/prometheus/alerts.yml")
	require.NoError(t, err)
	page, err := os.ReadFile("../../docs/metrics.md")
	require.NoError(t, err)
	names := regexp.MustCompile(`sandbox_shim_\w+`)
	for _, name := range names.FindAllString(string(rules), -1) {
		assert.Contains(t, printed, "# TYPE "+name+" ")
	}
	for _, name := range append(names.FindAllString(printed, -1), regexp.MustCompile(`SandboxShim\w+`).FindAllString(string(rules), -1)...) {
		assert.Contains(t, string(page), "`"+name+"`")
	}
}

// The shim starts twice for each task, and would pay for the library's initialisation.
func TestOnlySandboxctlLinksPrometheus(t *testing.T) {
	deps, err := exec.Command("go", "list", "-deps", "../containerd-shim-sandbox-v2", "../containerd-shim-sandbox-keeper").Output()
	require.NoError(t, err)
	assert.NotContains(t, string(deps), "prometheus")
}

// BenchmarkMetrics scrapes a full ledger of the default size, with no memory of an earlier scrape.
func BenchmarkMetrics(b *testing.B) {
	o := newOffline(b)
	ledgertest.Fill(b, o.dir(), 50_000)
	require.Empty(b, ledgerstore.New(o.dir()).Maintain(ledgerstore.Retention{}))
	for i := range 500 { // as many as come between two sweeps
		o.put(ledgertest.HexID("new", i), 0, 0)
	}
	for b.Loop() {
		require.Zero(b, run(b.Context(), []string{"sandboxctl", "metrics", "--root", o.root}, io.Discard, os.Stderr))
	}
}
