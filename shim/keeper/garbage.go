package keeper

import (
	"runtime/debug"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// The tables of Go's collector are larger than the rest of a keeper. The first few
// collections make them, and they stay. So calls that are only passed on, heartbeats and
// output allocate nothing, and the keeper of a pod that is only polled never collects.
const (
	// Jobs do leave garbage: an exec runs three, and leaves about 20 KiB. The collector's
	// tables grow with the heap and are never freed, so the keeper collects early.
	firstTrimJobs = 48
	trimEveryJobs = 16
	// gcPercent makes the Go runtime collect by itself before the heap reaches 1 MiB.
	gcPercent = 25
	// maxSpareCalls is more than usually overlap in one pod.
	maxSpareCalls = 16
	// maxNames is more than the Task API has services and methods, and maxNameSize longer than any.
	maxNames    = 32
	maxNameSize = 64
)

// garbage is what a keeper needs to make little of it. The keeper's mutex guards it.
type garbage struct {
	spareCalls []*call // answered, and free for the next
	names      names
	jobsToTrim int
}

func (k *keeper) limitGarbage() {
	debug.SetGCPercent(gcPercent)
	k.jobsToTrim = firstTrimJobs
}

// countJob gives garbage back to the kernel now and then. The Go runtime would let a
// megabyte gather after each collection. The caller holds mu.
func (k *keeper) countJob() {
	if k.jobsToTrim--; k.jobsToTrim == 0 {
		// A collection costs as much as the state is large, so a large one gets fewer.
		k.jobsToTrim = max(trimEveryJobs, len(k.calls)+len(k.records)+len(k.processes))
		go debug.FreeOSMemory()
	}
}

// newCall returns an empty call. The caller holds mu.
func (k *keeper) newCall() *call {
	last := len(k.spareCalls) - 1
	if last < 0 {
		return new(call)
	}
	c := k.spareCalls[last]
	k.spareCalls = k.spareCalls[:last]
	return c
}

// recycle keeps an answered call for newCall. If the call leaves garbage all the
// same, it counts as a job. The caller holds mu.
func (k *keeper) recycle(c *call, response []byte) {
	full := len(k.spareCalls) == maxSpareCalls
	if full || len(response) > wire.BufferSize {
		k.countJob()
	}
	if !full {
		*c = call{Call: wire.Call{Payload: wire.Reusable(c.Payload)}}
		k.spareCalls = append(k.spareCalls, c)
	}
}

// names are the services and methods that have been called.
type names []string

// intern returns name as a string, which is allocated only the first time.
func (n *names) intern(name []byte) string {
	for _, known := range *n {
		if known == string(name) {
			return known
		}
	}
	s := string(name)
	if len(*n) < maxNames && len(s) <= maxNameSize {
		*n = append(*n, s)
	}
	return s
}
