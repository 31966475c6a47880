package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containerd/console"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// inPod makes a run that of a pod's container, or of its pause container if that has no name.
func inPod(namespace, pod, container string) func(*ledger.Record) {
	return func(r *ledger.Record) {
		r.Namespace = criNamespace
		r.Identity = ledger.Identity{PodNamespace: namespace, PodName: pod, ContainerName: container, Pause: container == ""}
	}
}

func killed(stop ledger.Stop) func(*ledger.Record) {
	return func(r *ledger.Record) { r.Signal, r.Stop = 9, stop }
}

func (o offline) putStartFailure(id, text string, adjust ...func(*ledger.Record)) {
	r := ledgertest.Unfinished(ledgertest.Exited(o, id, 0, time.Now()))
	r.Pid, r.StartedAt, r.StartError = 0, time.Time{}, text
	for _, change := range adjust {
		change(&r)
	}
	require.NoError(o, ledgerstore.New(o.dir()).NoteStartFailure(r, time.Now()))
}

func (o offline) exitsOnTerminal(args ...string) string {
	terminal, path, err := console.NewPty()
	require.NoError(o, err)
	defer terminal.Close()
	out, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(o, err)
	go func() {
		defer out.Close()
		assert.Zero(o, run(o.Context(), append([]string{"sandboxctl", "exits", "--root", o.root}, args...), out, os.Stderr))
	}()
	text, _ := io.ReadAll(terminal) // It ends with EIO.
	return strings.ReplaceAll(string(text), "\r", "")
}

func TestExitsOfAPod(t *testing.T) {
	o := newOffline(t)
	o.put("first", 1, 6*time.Hour, inPod("shop", "web-5d9-abc", "app"))
	o.put("pause", 137, 5*time.Hour, inPod("shop", "web-5d9-abc", ""), killed(ledger.StopKilled))
	o.put("lost", 137, 4*time.Hour, inPod("shop", "web-5d9-xyz", ""), func(r *ledger.Record) { r.Source = ledger.SourceShimLost })
	o.put("staged", 0, 3*time.Hour, inPod("stage", "web-1", "app"))
	o.put("db", 0, 2*time.Hour, inPod("shop", "db-0", "db"))
	o.putStartFailure("broken", "no such program", inPod("shop", "web-5d9-abc", "app"))

	assert.Equal(t, []string{"first", "lost", "staged", "broken"}, o.ids("--pod", "web"))
	assert.Equal(t, []string{"first", "lost", "broken"}, o.ids("--pod", "shop/web"))
	assert.Equal(t, []string{"first", "pause", "broken"}, o.ids("--pod", "web-5d9-abc", "--all"))
	assert.Equal(t, []string{"db", "broken"}, o.ids("--pod", "shop/", "--tail", "2"))
	assert.Equal(t, []string{"pause"}, o.ids("containerd://pause"))
	assert.Regexp(t, `broken +shop/web-5d9-abc/app .* - +failed to start: no such program\n`, o.exits("--pod", "web"))

	t.Setenv("CONTAINERD_NAMESPACE", "buildkit")
	assert.Equal(t, []string{"db"}, o.ids("--pod", "db"))
	assert.Equal(t, []string{"first", "broken"}, o.ids("--pod", "shop/web-5d9-abc/app"))
	assert.Empty(t, o.ids("--pod", "shop/web-5d9-abc/sidecar"))
}

func TestExitsFindsADockerName(t *testing.T) {
	o := newOffline(t)
	o.put("abc", 0, 0, named("web"), func(r *ledger.Record) { r.Namespace = dockerNamespace })
	assert.Equal(t, []string{"abc"}, o.ids("web"))
	code, _, stderr := o.run("exits", "--root", o.root, "-n", "default", "web")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "other namespaces have runs: moby")
}

func TestExitsByTime(t *testing.T) {
	o := newOffline(t)
	for id, age := range map[string]time.Duration{"a": 50 * time.Hour, "b": 30 * time.Hour, "c": time.Hour} {
		o.put(id, 0, age)
	}
	assert.Equal(t, []string{"c"}, o.ids("--since", "1d"))
	assert.Equal(t, []string{"b"}, o.ids("--since", "1d12h", "--until", "2h"))
	assert.Equal(t, []string{"a"}, o.ids("--until", time.Now().Add(-40*time.Hour).Format(time.RFC3339)))
	assert.Equal(t, []string{"a", "b", "c"}, o.ids("--since", "2020-01-01"))
	assert.Equal(t, []string{"b"}, o.ids("--until", "1d", "--tail", "1"))
	assert.Empty(t, o.ids("--until", "1d", "c"))
}

func TestExitsQuietAndFormat(t *testing.T) {
	o := newOffline(t)
	o.put("job", 42, 0, named("a\x1bb"))
	assert.Equal(t, "job\n", o.exits("-q"))
	assert.Equal(t, "a\\x1bb\t42 error \"job\"\n", o.exits("--format", `{{.Name}}\t{{.ExitCode}} {{.Reason}} {{json .ID}}`))
	assert.Equal(t, o.exits("--json"), o.exits("--format", "json"))
}

func TestExitsSummary(t *testing.T) {
	o := newOffline(t)
	o.put("fine", 0, time.Minute, inPod("shop", "job", "main"))
	o.put("stopped", 143, time.Hour, inPod("shop", "db", "db"), func(r *ledger.Record) { r.Signal, r.Stop = 15, ledger.StopRequested })
	o.put("one", 1, 3*time.Hour, inPod("shop", "web", "app"))
	o.put("two", 137, 2*time.Hour, inPod("shop", "web", "app"), func(r *ledger.Record) { r.OOMKilled, r.OOMKills = true, 1 })
	assert.Regexp(t, `^WORKLOAD +RUNS +FAILURES +OOM KILLS +LAST EXIT +CODE +WHY
shop/web/app +2 +2 +1 +\S+ +137 +killed: out of memory
shop/job/main +1 +0 +0 +\S+ +0 +completed
shop/db/db +1 +0 +0 +\S+ +143 +stopped
$`, o.exits("-n", criNamespace, "--summary"))
	assert.Contains(t, o.exits("--pod", "web", "--summary", "--json"), `"workload":"shop/web/app","runs":2,"failures":2,"oom_kills":1,`)
}

func TestExitsOnATerminal(t *testing.T) {
	o := newOffline(t)
	id, pod := ledgertest.HexID(1), strings.Repeat("long-", 30)
	o.put(id, 137, time.Hour, inPod("shop", pod, "app"), killed(ledger.StopNone))
	o.put("hidden", 137, time.Hour, inPod("shop", pod, ""), killed(ledger.StopKilled))
	o.putStartFailure("broken", strings.Repeat("failed: ", 40)+"the cause")
	for _, args := range [][]string{{"-A"}, {"-A", "--summary"}} {
		table := o.exitsOnTerminal(args...)
		assert.Equal(t, 3, strings.Count(table, "\n"), table)
		assert.Contains(t, table, "the cause\n")
		assert.Regexp(t, `^((.{0,120}|.*the cause)\n)+$`, table)
	}
	assert.Regexp(t, id[:12]+` +shop/long.*….*/app .* killed from outside \(SIGKILL\)`, o.exitsOnTerminal("-A"))
	assert.Contains(t, o.exitsOnTerminal("-A", "--no-trunc"), id+"  shop/"+pod+"/app")
	assert.NotContains(t, o.exitsOnTerminal("-A", "--json"), "hidden")
}

func TestEmptyResultSaysWhereToLook(t *testing.T) {
	o := newOffline(t)
	hint := func() string {
		code, stdout, stderr := o.run("exits", "--root", o.root, "-n", "default", "--json")
		require.Zero(t, code)
		require.Empty(t, stdout)
		return stderr
	}
	assert.Contains(t, hint(), o.root+" has no ledger")
	o.put("a", 0, 0, inPod("shop", "web", "app"))
	o.put("b", 0, 0, func(r *ledger.Record) { r.Namespace = dockerNamespace })
	assert.Contains(t, hint(), "other namespaces have runs: k8s.io, moby")
}

// start runs sandboxctl until the test ends, and returns a function that reads its next line.
func (o offline) start(args ...string) (next func() string) {
	ctx, cancel := context.WithCancel(o.Context())
	r, w, err := os.Pipe()
	require.NoError(o, err)
	require.NoError(o, r.SetReadDeadline(time.Now().Add(time.Minute)))
	code := make(chan int)
	go func() { code <- run(ctx, append([]string{"sandboxctl", "--root", o.root}, args...), w, w) }()
	o.Cleanup(func() {
		cancel()
		assert.Zero(o, <-code)
		_, _ = r.Close(), w.Close()
	})
	lines := bufio.NewScanner(r)
	return func() string {
		require.True(o, lines.Scan(), "%v", lines.Err())
		return lines.Text()
	}
}

func TestExitsFollow(t *testing.T) {
	o := newOffline(t)
	o.put("skipped", 1, 2*time.Hour)
	o.put("last", 1, time.Hour)
	next := o.start("exits", "--follow", "--tail", "1", "--failed", "-q")
	require.Equal(t, "last", next())
	store := ledgerstore.New(o.dir())
	// An exit may be recorded long after it happened.
	for i, age := range []time.Duration{0, 9 * time.Hour} {
		for _, r := range []ledger.Record{ledgertest.Exited(t, "fine", 0, time.Now()), ledgertest.Exited(t, fmt.Sprint("new", i), 1, time.Now().Add(-age))} {
			_, err := store.Finish(r)
			require.NoError(t, err)
		}
		require.Equal(t, fmt.Sprint("new", i), next())
	}
}

func TestExitsRefusesBadFlags(t *testing.T) {
	o := newOffline(t)
	o.put("job", 0, 0)
	for args, want := range map[string]string{
		"--pod a/b/c/d":         "NAMESPACE/NAME",
		"--pod /web":            "NAMESPACE/NAME",
		"--tail -1":             "negative",
		"--until 1dd":           `--until "1dd"`,
		"--since 1h --until 2h": "before",
		"--json -q":             "together",
		"--summary --follow":    "together",
		"--format {{.ID":        "--format",
		"--format {{.Nope}}":    "Nope",
		"--stdin -f --tail 1":   "together",
		"containerd://":         "empty",
	} {
		code, stdout, stderr := o.run(append([]string{"exits", "--root", o.root}, strings.Fields(args)...)...)
		assert.Equal(t, 1, code, args)
		assert.Empty(t, stdout, args)
		assert.Contains(t, stderr, want, args)
	}
}
