package pod

import (
	"maps"
	"slices"

	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// Describe calls report once, with the keeper and its tasks, or with nil if the pod is not being served.
func (p *Pod) Describe(report func(*control.Keeper)) {
	p.ports.Clock.Go(func() {
		serving := false
		p.session.Do(func() {
			if serving = p.session.Serving(); serving {
				p.session.GoOrElse("status", func(j *replay.Job) { p.describe(j, report) }, func(*replay.Job) { report(nil) })
			}
		})
		if !serving {
			report(nil)
		}
	})
}

func (p *Pod) describe(j *replay.Job, report func(*control.Keeper)) {
	var keeper *control.Keeper
	defer func() { report(keeper) }() // also if the pod stops during the wait
	measured := p.session.Order(&wire.Measure{})
	measured.Await(j, timeouts.Stuck)
	keeper = &control.Keeper{Pid: p.keeper.Pid, Version: p.hello.Version, Namespace: p.hello.Namespace, Group: p.hello.Group, Tasks: []control.Task{}}
	if measured.Done {
		keeper.SpooledBytes = measured.Value.Spooled
	}
	for _, id := range slices.Sorted(maps.Keys(p.tasks)) {
		if t := p.tasks[id]; t.Init.Status != state.Tombstone {
			keeper.Tasks = append(keeper.Tasks, control.Task{
				ID: id, RunID: t.RunID, Pid: t.Init.Pid, Status: string(t.Init.Shown().Stored()), Execs: len(t.execs),
				Identity: t.Identity, Unrecorded: t.Unreserved || t.Init.Pid != 0 && t.Init.Exit != nil && !t.Recorded,
			})
		}
	}
}
