package recovery

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
)

// ErrPassedOver marks a problem that is no failure: a record may be that of a task, but that is not certain.
var ErrPassedOver = errors.New("its exit stays in the ledger only")

// lastTask returns the run of a container's last task, if that may still matter, or nil.
//
// containerd's work directories say which tasks existed. It makes one with each task and removes
// it with the task, and they outlast a reboot. So a run must match both the container and that
// directory. The ledger's holds say less, since they are released in the next boot whether or
// not the task is back. But they usually name the run, so that the ID's history need not be read.
func (x *runIndex) lastTask(c container, workDir string, openInCRI bool) (*run, error) {
	held := x.held[c.containerName]
	made, err := birth(workDir)
	gone := errors.Is(err, fs.ErrNotExist)
	if err != nil && !gone {
		return nil, err
	} else if gone && len(held) == 0 && !openInCRI {
		return nil, nil
	}
	historyOf := func(runs []run) ([]run, error) {
		history, problem := readInOrder(runs)
		// CRI uses an ID only once.
		return slices.DeleteFunc(history, func(r run) bool { return !openInCRI && !c.owns(r.Record) }), problem
	}
	id := bundle.IDOf(workDir)
	history, problem := historyOf(held)
	i := matchByID(history, id)
	if i < 0 {
		history, problem = historyOf(x.all(c.containerName))
		i = matchByID(history, id)
	}
	switch last := len(history) - 1; {
	case i >= 0:
	case !gone:
		i = matchByTime(history, made)
	case last >= 0 && problem == nil && (history[last].held || openInCRI):
		// A power cut has taken the directory, or CRI has deleted the task. An unreadable record may be that of a later run.
		i = last
	}
	if i < 0 {
		return nil, cmp.Or(problem, passedOver(c, held))
	}
	// If the ledger is on another file system, a power cut can bring back the work directory of an earlier run.
	last := history[i]
	for _, later := range history[i+1:] {
		if later.BootID == last.BootID && later.held {
			last = later
		}
	}
	return &last, nil
}

// owns reports whether a run is this container's, and not that of an earlier one with its ID, or of another containerd's.
func (c container) owns(r *ledgerfile.Record) bool {
	switch {
	case !r.ContainerCreatedAt.IsZero():
		return r.ContainerCreatedAt.Equal(c.createdAt)
	case r.WorkDirID == "": // An earlier release has recorded nothing better.
		return !r.CreatedAt.Before(c.createdAt)
	}
	return hasItsBundle(r)
}

func hasItsBundle(r *ledgerfile.Record) bool {
	manifest, err := disk.ReadManifest(bundle.Dir(r.Bundle))
	return err == nil && manifest.RunID == r.RunID
}

// passedOver says why the latest held run that might be a container's task has not been taken for it.
func passedOver(c container, held []run) error {
	history, _ := readInOrder(held)
	for _, r := range slices.Backward(history) {
		switch {
		case hasItsBundle(r.Record) && !r.Ended():
		case c.owns(r.Record):
			return fmt.Errorf("run %s had another work directory, as when containerd's root has been copied: %w", r.RunID, ErrPassedOver)
		case r.ContainerCreatedAt.IsZero():
			return fmt.Errorf("run %s may be that of an earlier container with this ID: %w", r.RunID, ErrPassedOver)
		}
	}
	return nil
}

// matchByID returns the index of the latest run that had a work directory, or -1.
func matchByID(history []run, id bundle.DirID) int {
	for i, r := range slices.Backward(history) {
		if id != "" && r.WorkDirID == string(id) {
			return i
		}
	}
	return -1
}

// matchByTime is for the records of earlier releases, which do not name their work
// directory. It returns the index of the one that followed its making, or -1.
func matchByTime(history []run, made time.Time) int {
	index := -1
	var best *ledgerfile.Record
	for i, r := range history {
		if r.WorkDirID == "" && followsSooner(made, r.Record, best) {
			index, best = i, r.Record
		}
	}
	return index
}

// followsSooner reports whether a run was created soon after a moment, and sooner
// than another, which may be nil. An older run can have a later time, if the clock has been set back.
func followsSooner(moment time.Time, r, other *ledgerfile.Record) bool {
	delay := r.CreatedAt.Sub(moment)
	switch {
	case delay < 0 || delay > timeouts.BundleToCreate:
		return false
	case other == nil:
		return true
	case delay < time.Second && other.CreatedAt.Sub(moment) < time.Second:
		return r.CreatedAt.After(other.CreatedAt) // some file systems keep only whole seconds
	}
	return r.CreatedAt.Before(other.CreatedAt)
}
