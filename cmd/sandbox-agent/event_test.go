package main

import (
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

// failure returns a run of a container in the pod shop/web.
func failure(t *testing.T, container string, ended time.Time, ran time.Duration) ledgerfile.Record {
	run := ledgertest.Exited(t, container, 1, ended)
	run.Namespace, run.StartedAt = criNamespace, ended.Add(-ran)
	run.Identity = ledgerfile.Identity{PodNamespace: "shop", PodName: "web", PodUID: "uid", ContainerName: container}
	return run
}

func TestAnEventSaysWhy(t *testing.T) {
	type record = ledgerfile.Record
	for want, change := range map[string]func(*record){
		"ContainerOOM Container app (ran 1h2m7s, peak memory 512MiB, exit code 137): killed: out of memory": func(r *record) {
			r.OOMKilled, r.PeakMemory, *r.ExitCode = true, 512<<20, 137
		},
		"ContainerError Container app (ran 1h2m7s, exit code 1): exited with an error; OOM kills in the container: 1": func(r *record) {
			r.OOMKills = 1
		},
		"ContainerStopIgnored Container app (ran 1h2m7s, exit code 137): killed after SIGTERM was ignored": func(r *record) {
			r.Stop, r.StopSignal, r.Restarted, *r.ExitCode = ledgerfile.StopEscalated, 15, true, 137
		},
		"ContainerRestarted Container app (ran 1h2m7s, exit code 0): stopped and restarted": func(r *record) {
			r.Stop, r.Restarted, *r.ExitCode = ledgerfile.StopRequested, true, 0
		},
		"ContainerStartFailed Container app: failed to start: no such file": func(r *record) {
			r.Source, r.ExitCode, r.Pid = ledgerfile.SourceStartFailed, nil, 0
			r.StartError = "OCI runtime create failed: runc create failed: unable to start container process: no such file"
		},
		"ContainerShimLost The pause container: shim lost (not authoritative)": func(r *record) {
			r.Pause, r.Source, r.ExitCode = true, ledgerfile.SourceShimLost, nil
		},
	} {
		run := failure(t, "app", time.Now(), time.Hour+127*time.Second)
		change(&run)
		event := eventOf("node", run)
		assert.Equal(t, want, event.Reason+" "+event.Message)
	}
}

func TestAContainersTextStaysTextAndIsBounded(t *testing.T) {
	for padding := range 3 {
		run := failure(t, "app", time.Now(), 0)
		run.Source, run.ExitCode, run.Pid = ledgerfile.SourceStartFailed, nil, 0
		run.StartError = "%s\n\x1b[2J\u202e\xff" + strings.Repeat("x", padding) + strings.Repeat("語", 1000)
		message := eventOf("node", run).Message
		assert.Contains(t, message, `Container app: failed to start: %s\n\x1b[2J\u202e\xff`)
		assert.LessOrEqual(t, len("(combined from similar events): "+message), 1024)
		assert.True(t, utf8.ValidString(message))
		assert.False(t, strings.ContainsFunc(message, func(r rune) bool { return !unicode.IsPrint(r) }))
	}
}
