package main

import (
	"fmt"
	"strings"

	"github.com/docker/go-units"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
)

const (
	// component is promised to field selectors, and the chart's admission policy names it.
	component = "sandbox-agent"
	// maxMessage leaves room for the correlator's prefix in the 1,024 bytes that the events API allows.
	maxMessage = 960
)

// eventOf describes a pod's failed run. It depends on nothing but the run.
func eventOf(node string, run ledgerfile.Record) *corev1.Event {
	ended := metav1.NewTime(run.ExitedAt)
	return &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: run.PodNamespace, Name: run.PodName + "." + run.RunID},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "v1", Kind: "Pod", Namespace: run.PodNamespace, Name: run.PodName, UID: types.UID(run.PodUID),
		},
		Source: corev1.EventSource{Component: component, Host: node},
		Type:   corev1.EventTypeWarning, Reason: reasonOf(run), Message: messageOf(run),
		Count: 1, FirstTimestamp: ended, LastTimestamp: ended,
	}
}

// reasonOf turns stop_ignored into ContainerStopIgnored.
func reasonOf(run ledgerfile.Record) string {
	reason := "Container"
	for word := range strings.SplitSeq(ledgerfile.ReasonOf(run).String(), "_") {
		reason += strings.ToUpper(word[:1]) + word[1:]
	}
	return strings.Replace(reason, "Oom", "OOM", 1)
}

// messageOf puts the cause last, since that may end in the runtime's text, which is cut.
func messageOf(run ledgerfile.Record) string {
	message := "Container " + run.ContainerName
	if run.Pause {
		message = "The pause container"
	}
	var facts []string
	if ran, known := exitline.Ran(run); known {
		facts = append(facts, fmt.Sprint("ran ", ran))
	}
	if run.PeakMemory > 0 {
		facts = append(facts, "peak memory "+units.BytesSize(float64(run.PeakMemory)))
	}
	if run.ExitCode != nil {
		facts = append(facts, fmt.Sprint("exit code ", *run.ExitCode))
	}
	if len(facts) > 0 {
		message += " (" + strings.Join(facts, ", ") + ")"
	}
	// An ignored stop is reported before its restart is known, and must read the same to the next agent.
	run.Restarted = ledgerfile.ReasonOf(run) == ledgerfile.Restarted
	if message = safetext.Printable(message + ": " + exitline.Brief(exitline.Why(run))); len(message) > maxMessage {
		const mark = "…"
		return strings.ToValidUTF8(message[:maxMessage-len(mark)], "") + mark
	}
	return message
}
