package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// offline is a node whose containerd is down.
type offline struct {
	testing.TB
	root string
}

func newOffline(t testing.TB) offline {
	root := t.TempDir()
	t.Setenv("CONTAINERD_ADDRESS", filepath.Join(root, "no.sock"))
	t.Setenv("CONTAINERD_NAMESPACE", "")
	return offline{t, root}
}

func (o offline) dir() string { return string(ledgerfile.DefaultDir(o.root)) }

func (o offline) put(id string, code uint32, age time.Duration, adjust ...func(*ledger.Record)) string {
	r := ledgertest.Exited(o, id, code, time.Now().Add(-age))
	for _, change := range adjust {
		change(&r)
	}
	return ledgertest.Put(o, o.dir(), r)
}

func named(name string) func(*ledger.Record) { return func(r *ledger.Record) { r.Name = name } }

func (o offline) run(args ...string) (code int, stdout, stderr string) {
	var out, errOut bytes.Buffer
	code = run(o.Context(), append([]string{"sandboxctl"}, args...), &out, &errOut)
	return code, out.String(), errOut.String()
}

func (o offline) exits(args ...string) string {
	o.Helper()
	code, stdout, stderr := o.run(append([]string{"exits", "--root", o.root}, args...)...)
	require.Zero(o, code, stderr)
	return stdout
}

func (o offline) ids(args ...string) (ids []string) {
	o.Helper()
	for line := range strings.Lines(o.exits(append(args, "--json")...)) {
		var run exitLine
		require.NoError(o, json.Unmarshal([]byte(line), &run))
		ids = append(ids, run.ID)
	}
	return ids
}

func TestExitsJSONFields(t *testing.T) {
	o := newOffline(t)
	r := ledgertest.Exited(t, "job", 0, time.Date(2026, 3, 1, 12, 0, 0, 5000, time.UTC))
	r.ExitCode, r.StartedAt, r.Source, r.BootID = nil, time.Time{}, ledger.SourceShimLost, "boot"
	ledgertest.Put(t, o.dir(), r)
	assert.JSONEq(t, `{"namespace":"default","id":"job","name":"","run_id":"`+r.RunID+`","boot_id":"boot","pid":4242,
		"exit_code":null,"signal":0,"oom_killed":false,"oom_kills":0,"created_at":"2026-03-01T11:59:58.000005000Z",
		"started_at":null,"exited_at":"2026-03-01T12:00:00.000005000Z","cpu_time_ns":0,"peak_memory_bytes":0,
		"source":"shim-lost","authoritative":false,"reason":"shim_lost","failed":true,"why":"shim lost (not authoritative)"}`, o.exits("--json"))
}

func TestExitsFiltersAndOrder(t *testing.T) {
	o := newOffline(t)
	o.put("long", 0, time.Minute, func(r *ledger.Record) { r.CreatedAt = r.CreatedAt.Add(-99 * time.Hour) })
	o.put("old", 1, 3*time.Hour)
	o.put("other", 1, 2*time.Hour, func(r *ledger.Record) { r.Namespace = "tenant" })
	o.put("running", 0, 0, func(r *ledger.Record) { *r = ledgertest.Unfinished(*r) })

	assert.Equal(t, []string{"old", "long"}, o.ids())
	assert.Equal(t, []string{"long"}, o.ids("--since", "1h"))
	assert.Equal(t, []string{"old"}, o.ids("--failed"))
	assert.Equal(t, []string{"old", "other", "long"}, o.ids("--all-namespaces"))
	assert.Equal(t, []string{"old"}, o.ids("old"))
	assert.Empty(t, o.ids("running"))
	assert.Empty(t, o.ids("--failed", "long"))
	assert.Regexp(t, `(?m)^tenant +other `, o.exits("-A"))
	t.Setenv("CONTAINERD_NAMESPACE", "tenant")
	assert.Equal(t, []string{"other"}, o.ids())
	assert.Equal(t, []string{"old", "long"}, o.ids("--namespace", "default"))
}

func TestExitsTableSaysWhy(t *testing.T) {
	o := newOffline(t)
	for i, c := range []struct {
		want   string
		code   uint32
		adjust func(*ledger.Record)
	}{
		{"1s +0 +completed", 0, func(*ledger.Record) {}},
		{"42 +exited with an error", 42, func(*ledger.Record) {}},
		{"143 +killed by SIGTERM", 143, func(r *ledger.Record) { r.Signal = 15 }},
		{"137 +killed: out of memory", 137, func(r *ledger.Record) { r.Signal, r.OOMKilled, r.OOMKills = 9, true, 1 }},
		{"completed; OOM kills in the container: 1", 0, func(r *ledger.Record) { r.OOMKills = 1 }},
		{"137 +never started", 137, func(r *ledger.Record) { r.StartedAt = time.Time{} }},
		{`- +137 +shim lost \(not authoritative\)`, 137, func(r *ledger.Record) { r.Source = ledger.SourceShimLost }},
		{`- +- +lost in a reboot \(not authoritative\)`, 0, func(r *ledger.Record) { *r = ledgertest.Unfinished(*r); r.BootID = "earlier" }},
	} {
		id := fmt.Sprint("job", i)
		o.put(id, c.code, 0, c.adjust)
		assert.Regexp(t, "^ID +NAME +ENDED +RAN +CODE +WHY\n"+id+" .* "+c.want+"\n$", o.exits(id))
	}
}

func TestNameOrUniquePrefix(t *testing.T) {
	o := newOffline(t)
	first, second := "abc1"+strings.Repeat("0", 60), "abc2"+strings.Repeat("0", 60)
	var all []containers.Container
	for id, name := range map[string]string{first: "web", second: "db", "db": "", "job-10": "", "help": ""} {
		o.put(id, 0, 0, named(name))
		all = append(all, containers.Container{ID: id, Labels: map[string]string{nameLabel: name}})
	}
	assert.Equal(t, []string{"db"}, o.ids("db"), "an ID comes before a name")
	assert.Equal(t, []string{"help"}, o.ids("help"))
	for reference, want := range map[string]string{"web": first, "abc2": second} {
		assert.Equal(t, []string{want}, o.ids(reference))
		id, err := pickContainer(all, reference, true)
		require.NoError(t, err)
		assert.Equal(t, want, id)
	}
	for reference, want := range map[string]string{"abc": "ambiguous", "job-1": `"job-1"`, "../x": `"../x"`} {
		code, _, stderr := o.run("--root", o.root, "exits", reference)
		assert.Equal(t, 1, code)
		assert.Contains(t, stderr, want)
		id, err := pickContainer(all, reference, true)
		assert.Empty(t, id)
		assert.Equal(t, want == "ambiguous", err != nil)
	}
}

func TestNoTerminalEscapes(t *testing.T) {
	const hostile = "é\x1b[2J\u009b\u202e\x7f\t\n\U000e0001"
	o := newOffline(t)
	o.put("job", 0, 0, named(hostile))
	_, _, stderr := o.run("--root", hostile+"\xff", "exits")
	table, line := o.exits(), o.exits("--json")
	assert.Contains(t, table, `é\x1b[2J\u009b\u202e\x7f\t\n\U000e0001`)
	assert.Contains(t, stderr, `é\x1b[2J\u009b\u202e\x7f\t\n\U000e0001\xff`)
	assert.Contains(t, line, `é\u001b[2J\u009b\u202e\u007f\t\n\udb40\udc01`)
	var run exitLine
	require.NoError(t, json.Unmarshal([]byte(line), &run))
	assert.Equal(t, hostile, run.Name)
}

func TestExitsNamesADamagedRecord(t *testing.T) {
	o := newOffline(t)
	o.put("good", 0, 0)
	path := o.put("bad", 0, 0)
	require.NoError(t, os.Truncate(path, 100))
	assert.Equal(t, []string{"good"}, o.ids())
	_, _, stderr := o.run("exits", "--root", o.root)
	assert.Contains(t, stderr, path+": damaged record")
}

func TestBadUsageNamesTheCause(t *testing.T) {
	o := newOffline(t)
	for args, want := range map[string]string{
		"exist":                       `unknown command "exist"`,
		"exits":                       "--root",
		"exits a b":                   `unexpected argument "b"`,
		"exits --since tomorrow":      "tomorrow",
		"exits --since -1h":           "positive",
		"exits --nope":                "nope",
		"-n ../x exits --root /":      "invalid namespace",
		"-n ../x wait job":            "invalid namespace",
		"exits --root /no/such/place": "/no/such/place",
		"wait":                        "needs the ID",
		"wait --timeout -1s job":      "negative",
		"wait --timeout 50ms job":     "timed out after 50ms",
		"upgrade now":                 `unexpected argument "now"`,
	} {
		code, stdout, stderr := o.run(strings.Fields(args)...)
		assert.Equal(t, 1, code, args)
		assert.Empty(t, stdout, args)
		assert.Contains(t, stderr, want, args)
	}
}

func TestStatusAndUpgradeWithoutAServer(t *testing.T) {
	o := newOffline(t)
	code, stdout, stderr := o.run("status", "--json")
	require.Zero(t, code)
	assert.JSONEq(t, `{"server":null,"other_servers":[],"keepers":[],"tasks":0,"undelivered_events":0,"spooled_bytes":0,"ledger":null}`, stdout)
	assert.Contains(t, stderr, "--root")

	o.put("job", 0, 0)
	_, stdout, _ = o.run("status", "--root", o.root)
	assert.Regexp(t, `(?s)Server: +not running.*Ledger: +1 run, `, stdout)
	code, stdout, _ = o.run("upgrade")
	assert.Zero(t, code)
	assert.Contains(t, stdout, "No server is running")
}

func BenchmarkExits(b *testing.B) {
	o := newOffline(b)
	ledgertest.Fill(b, o.dir(), 50_000)
	id := ledgertest.HexID(777)
	for _, c := range [][]string{{"ID", id}, {"name", "job-777"}, {"prefix", id[:12]}, {"table"}, {"json", "--json"}} {
		b.Run(c[0], func(b *testing.B) {
			for b.Loop() {
				require.Zero(b, run(b.Context(), append([]string{"sandboxctl", "exits", "--root", o.root}, c[1:]...), io.Discard, os.Stderr))
			}
		})
	}
}
