package storm

import (
	"fmt"
	"strings"
)

// A kind is something that the storm counts.
type kind int

// The faults come first.
const (
	madeUp255 kind = iota
	unknownButRan
	unknownAndNeverRan
	failedButNeverRan
	oomBecameError
	createdButRan
	startErrorButRan
	wrongCode
	wrongTime
	neverEnded
	lostLog
	ranTwice
	lostPod
	refusedCall
	leakedBundle
	otherLeak

	// From here on, each kind is CRI's own doing, and is counted only with the evidence for that.
	cutRunPodSandbox
	cutCreateContainer
	unknownAfterCutCreate
	refusedSnapshot
	startErrorAfterCutStart
	wrongStartTime
	lineDiedWithContainerd
	lateOOMReason
	leakedShm
	kinds
)

func (k kind) isFault() bool { return k < cutRunPodSandbox }

func (k kind) String() string {
	return [kinds]string{
		madeUp255:          "made-up 255",
		unknownButRan:      "UNKNOWN although it ran",
		unknownAndNeverRan: "UNKNOWN although it was created whole",
		failedButNeverRan:  "an exit although it never ran",
		oomBecameError:     "OOMKilled became Error",
		createdButRan:      "CREATED although it ran",
		startErrorButRan:   "StartError although it ran",
		wrongCode:          "wrong code or reason",
		wrongTime:          "wrong time of the exit",
		neverEnded:         "RUNNING for ever",
		lostLog:            "lost or repeated line of the log",
		ranTwice:           "ran twice",
		lostPod:            "pod no longer ready",
		refusedCall:        "call failed although containerd was up",
		leakedBundle:       "leaked bundle",
		otherLeak:          "other leak",

		cutRunPodSandbox:        "stop inside RunPodSandbox",
		cutCreateContainer:      "stop inside CreateContainer",
		unknownAfterCutCreate:   "  which left the container UNKNOWN",
		refusedSnapshot:         "snapshot refused after such a stop",
		startErrorAfterCutStart: "StartError from a stop, and it never ran",
		wrongStartTime:          "start time missing, or that of the restart",
		lineDiedWithContainerd:  "line that containerd read and did not log",
		lateOOMReason:           "OOMKilled only at a later look",
		leakedShm:               "mount left by a stop inside RunPodSandbox",
	}[k]
}

// A Tally has the counts of one or more storms.
type Tally struct {
	containers, restarts int
	counts               [kinds]int
}

// Add adds another storm's counts.
func (t *Tally) Add(other Tally) {
	t.containers += other.containers
	t.restarts += other.restarts
	for k, count := range other.counts {
		t.counts[k] += count
	}
}

func (t Tally) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%d containers and %d restarts. Faults:\n", t.containers, t.restarts)
	for k := range kinds {
		if k == cutRunPodSandbox {
			out.WriteString("Counted apart:\n")
		}
		fmt.Fprintf(&out, "%7d  %v\n", t.counts[k], k)
	}
	return out.String()
}
