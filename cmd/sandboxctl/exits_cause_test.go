package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func stopped(r *ledger.Record) { r.Stop, r.StopSignal = ledger.StopRequested, 15 }

func TestEveryFormHasTheSameRuns(t *testing.T) {
	o := newOffline(t)
	o.put("probed", 0, 5*time.Hour, inPod("shop", "web", "app"), stopped)
	o.put("deleted", 143, 4*time.Hour, inPod("shop", "web", "app"), stopped)
	o.put("pause", 137, 3*time.Hour, inPod("shop", "web", ""), killed(ledger.StopKilled))
	o.putStartFailure("broken", "no such program", inPod("shop", "job", "main"))
	for flags, want := range map[string][]string{"": {"probed", "deleted", "broken"}, "--failed": {"probed", "broken"}, "--all": {"probed", "deleted", "pause", "broken"}} {
		for _, form := range []string{"", "--json", "--format json", "-q", "--no-trunc", "--format {{.ID}}"} {
			args := strings.Fields("-n k8s.io " + flags + " " + form)
			for _, output := range []string{o.exits(args...), o.exitsOnTerminal(args...)} {
				for _, id := range []string{"probed", "deleted", "pause", "broken"} {
					assert.Equal(t, strings.Contains(fmt.Sprint(want), id), strings.Contains(output, id), "%s in %v:\n%s", id, args, output)
				}
			}
		}
	}
	assert.Regexp(t, `\nprobed +shop/web/app .* 0 +stopped and restarted\n`, o.exits("-n", criNamespace))
	assert.Regexp(t, `\nshop/web/app +2 +1 `, o.exits("-n", criNamespace, "--summary"))
}

func TestBareExitsShowsWhatTheHostHas(t *testing.T) {
	o := newOffline(t)
	o.put("member", 1, 2*time.Hour, inPod("shop", "web", "app"))
	o.put("foreign", 1, time.Hour, func(r *ledger.Record) { r.Namespace = "tenant" })
	assert.Regexp(t, "^ID .*\nmember +shop/web/app .*\n$", o.exits())
	o.put("abc", 0, 0, named("db"), func(r *ledger.Record) { r.Namespace = dockerNamespace })
	assert.Regexp(t, "^NAMESPACE .*\nk8s.io +member .*\nmoby +abc +db .*\n$", o.exits())
	assert.Equal(t, []string{"member"}, o.ids("member"))
	_, _, stderr := o.run("exits", "--root", o.root, "shop/web/app")
	assert.Contains(t, stderr, "use --pod")
	t.Setenv("CONTAINERD_NAMESPACE", "default")
	assert.Empty(t, o.ids())
}

func TestSummaryGoesByOwner(t *testing.T) {
	o := newOffline(t)
	for i, end := range []string{"x7k2p", "b4n8q", "zz9vw"} {
		o.put(fmt.Sprint("job", i), 1, time.Hour, inPod("shop", "report-"+end, "main"), func(r *ledger.Record) { r.Owner = "report" })
		o.put(fmt.Sprint("web", i), 0, time.Hour, inPod("shop", "web-7d9c8b6f54-"+end, "app")) // as an earlier release wrote it
	}
	assert.Regexp(t, "^WORKLOAD .*\nshop/report/main +3 +3 .*\nshop/web/app +3 +0 .*\n$", o.exits("-n", criNamespace, "--summary"))
}

func TestATerminalShowsTheWholeCause(t *testing.T) {
	o := newOffline(t)
	pod := inPod("production", "checkout-service-7d9c8b6f54-x7k2p", "application")
	o.put(ledgertest.HexID(1), 137, time.Hour, pod, func(r *ledger.Record) { r.OOMKills = 1 })
	const cause = `exec: "/no-such-program": stat /no-such-program: no such file or directory`
	o.putStartFailure(ledgertest.HexID(2), "OCI runtime create failed: runc create failed: unable to start container process: error during container init: "+cause, pod)
	table := o.exitsOnTerminal("-A")
	assert.Contains(t, table, "  exited with an error; OOM kills in the container: 1\n")
	assert.Contains(t, table, "  failed to start: "+cause+"\n")
	assert.Contains(t, table, time.Now().Format(" MST "))
	assert.Contains(t, o.exitsOnTerminal("-A", "--summary"), cause)
	assert.Contains(t, o.exitsOnTerminal("-A", "--no-trunc"), "runc create failed")
}

func TestTimesAsPeopleSayThem(t *testing.T) {
	zone := time.FixedZone("CET", 3600)
	now := time.Date(2026, 3, 1, 9, 30, 0, 0, zone)
	for text, want := range map[string]string{
		"yesterday": "2026-02-28 00:00:00", "today": "2026-03-01 00:00:00", "yesterday 22:00": "2026-02-28 22:00:00",
		"22:00": "2026-02-28 22:00:00", "9:15:30": "2026-03-01 09:15:30",
		"2026-03-01 08:00:00 CET": "2026-03-01 08:00:00", "2026-03-01 08:00:00 UTC": "2026-03-01 09:00:00",
	} {
		at, err := parseTime(text, now)
		require.NoError(t, err, text)
		assert.Equal(t, want, at.In(zone).Format(time.DateTime), text)
	}
	for _, text := range []string{"25:00", "2026-03-01 08:00:00 PST"} {
		_, err := parseTime(text, now)
		require.Error(t, err, text)
	}

	o := newOffline(t)
	o.put("job", 0, 0)
	assert.Equal(t, []string{"job"}, o.ids("--since", time.Now().Add(-time.Hour).Format("15:04"), "--until", time.Now().Add(3*time.Hour).Format("15:04")))
}

func TestCountersShareTheMeaningOfFailure(t *testing.T) {
	o := newOffline(t)
	follows := func(r *ledger.Record) { r.FollowsStop = true }
	o.put("first", 0, 3*time.Hour, inPod("shop", "web", "app"), stopped)
	o.put("second", 0, 2*time.Hour, inPod("shop", "web", "app"), stopped, follows)
	o.put("third", 0, 0, inPod("shop", "web", "app"), follows, func(r *ledger.Record) { *r = ledgertest.Unfinished(*r) })
	o.put("pause", 137, time.Hour, inPod("shop", "db", ""), killed(ledger.StopKilled))
	for range 2 {
		_, printed, _ := o.run("metrics", "--root", o.root)
		for _, line := range []string{`exits_total{reason="killed"} 0`, `exits_total{reason="stopped"} 2`, `failures_total{reason="restarted"} 2`} {
			assert.Contains(t, printed, "\nsandbox_shim_"+line+"\n")
		}
		assert.NotContains(t, printed, `failures_total{reason="stopped"}`)
		require.Empty(t, ledgerstore.New(o.dir()).Maintain(ledgerstore.Retention{MaxAge: time.Minute}))
	}
}

// agentLines returns the ledger's runs as the agent of a node prints them.
func (o offline) agentLines(node string) (lines []string) {
	for text := range strings.Lines(o.exits("--json")) {
		var line exitLine
		require.NoError(o, json.Unmarshal([]byte(text), &line))
		line.Node = node
		encoded, err := json.Marshal(line)
		require.NoError(o, err)
		lines = append(lines, string(encoded))
	}
	return lines
}

func TestExitsReadsTheAgentsLogs(t *testing.T) {
	one, two := newOffline(t), newOffline(t)
	one.put("probed", 0, 3*time.Hour, inPod("shop", "web-7d9c8b6f54-x7k2p", "app"), stopped)
	early := one.agentLines("node-1")[0]
	one.put("deleted", 143, time.Hour, inPod("shop", "web-7d9c8b6f54-x7k2p", "app"), stopped)
	two.put("crashed", 1, 2*time.Hour, inPod("shop", "web-7d9c8b6f54-b4n8q", "app"))
	late, other := one.agentLines("node-1"), two.agentLines("node-2")[0]
	logs := strings.Join([]string{
		early, "[pod/agent-a/agent] " + late[1], `{"level":"info","msg":"started"}`, "", strings.Repeat("x", 1<<17), other[:len(other)/2],
		"[pod/agent-a/agent] 2026-03-01T12:00:00.123456789Z " + late[0], early, `{"run_id":"1","source":"wait"}`, "2026-03-01T12:00:00Z " + other, other,
	}, "\r\n")
	utf16 := []byte{0xff, 0xfe}
	for _, b := range []byte(logs) {
		utf16 = append(utf16, b, 0)
	}
	exits := func(input string, args ...string) (stdout, stderr string) {
		path, stdin := filepath.Join(one.root, "logs"), os.Stdin
		require.NoError(t, os.WriteFile(path, []byte(input), 0o600))
		file, err := os.Open(path)
		require.NoError(t, err)
		defer func() { os.Stdin, _ = stdin, file.Close() }()
		os.Stdin = file
		code, stdout, stderr := one.run(append([]string{"exits", "--stdin"}, args...)...)
		require.Zero(t, code, stderr)
		return stdout, stderr
	}
	for _, input := range []string{logs, "\ufeff" + logs + "\r\n", string(utf16)} {
		table, stderr := exits(input)
		assert.Regexp(t, "^NODE +ID .*\nnode-1 +probed .* stopped and restarted\nnode-2 +crashed .* exited with an error\nnode-1 +deleted .* stopped\n$", table)
		assert.Regexp(t, "^sandboxctl: line 6 .*\nsandboxctl: line 9 .*\n$", stderr)
	}
	for args, want := range map[string]string{
		"--summary":                   "^LAST NODE +WORKLOAD .*\nnode-1 +shop/web/app +3 +2 .*\n$",
		"--failed -q":                 "^probed\ncrashed\n$",
		"--since 150m --tail 1 -q":    "^deleted\n$",
		"--pod shop/db -q":            "^$",
		"--follow --failed -q":        "^probed\ncrashed\n$",
		"containerd://crashed --json": `^\{"node":"node-2",.*\n$`,
	} {
		stdout, _ := exits(logs, strings.Fields(args)...)
		assert.Regexp(t, want, stdout, args)
	}
	_, stderr := exits("error: You must be logged in to the server\n")
	assert.Contains(t, stderr, "no line of JSON")
	_, stderr = exits(logs, "-n", "default")
	assert.Contains(t, stderr, "other namespaces have runs: k8s.io")

	crashed, _ := exits(logs, "crashed", "--json")
	crashed = strings.TrimSpace(crashed)
	for input, warning := range map[string]string{
		"\x1b[32m" + crashed + "\x1b[0m":            "^$",
		crashed + "error: unexpected EOF":           "^$",
		`{app="agent"} ` + crashed:                  "^$",
		`{"stream":"stdout","log":` + crashed + "}": "^$",
		crashed[:len(crashed)/2] + crashed:          "^sandboxctl: line 1 .*left out.*\n$",
	} {
		stdout, stderr := exits(input, "-q")
		assert.Equal(t, "crashed\n", stdout, input)
		assert.Regexp(t, warning, stderr, input)
	}

	for args, warning := range map[string]string{
		"agent.log":        `^sandboxctl: standard input has no run of "agent.log"\n$`,
		"shop/web/app":     `no run of "shop/web/app"; for a pod, use --pod`,
		"deleted --failed": "^$",
	} {
		deleted, _ := exits(logs, "deleted", "--json")
		_, stderr := exits(deleted, strings.Fields(args)...)
		assert.Regexp(t, warning, stderr, args)
	}
}

func TestANameIsNotTakenForAPrefixInAnotherNamespace(t *testing.T) {
	o := newOffline(t)
	hex := func(prefix string) string { return prefix + ledgertest.HexID(prefix)[len(prefix):] }
	o.put(hex("db"), 0, 0)
	o.put("dockers", 0, 0, named("db"), func(r *ledger.Record) { r.Namespace = dockerNamespace })
	o.put(hex("cafe01"), 0, 0, inPod("shop", "web", "app"))
	assert.Equal(t, []string{"dockers"}, o.ids("db"))
	assert.Equal(t, []string{hex("db")}, o.ids("d"))
	for _, args := range [][]string{{"cafe01"}, {"-n", criNamespace, "cafe"}, {"containerd://cafe"}} {
		assert.Equal(t, []string{hex("cafe01")}, o.ids(args...))
	}
	code, _, stderr := o.run("exits", "--root", o.root, "cafe")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, `no run of "cafe"`)
}
