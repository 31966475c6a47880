package differential

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// An aspect is one of the things that are compared after a step.
type aspect string

const (
	ofReply  aspect = "reply"
	ofEvents aspect = "events"
	ofHooks  aspect = "hooks"
	ofOutput aspect = "output"
	ofWait   aspect = "the Wait in flight"
)

// A subject is an aspect of one process.
type subject struct {
	aspect  aspect
	process string
}

// settle waits until all that the model expects after a step has happened. If the
// task is gone, that includes the end of its shim and of all that was made for it.
func (s *side) settle(ctx context.Context, st step, m *model) error {
	return harness.Until(ctx, func() error {
		for _, i := range s.instances {
			i.stdout.read()
			i.stderr.read()
		}
		for _, p := range m.processes {
			if err := s.checkProcess(p); err != nil {
				return fmt.Errorf("%s %w", p.name, err)
			}
		}
		if have := s.population(s.id); have != m.population() {
			return fmt.Errorf("the container has %d processes, not %d", have, m.population())
		}
		if m.init().phase == absent && (st.action == create || st.action == remove) {
			if left := s.leftovers(s.id); len(left) > 0 {
				return fmt.Errorf("left behind: %s", strings.Join(left, "; "))
			}
		}
		if have := s.newEvents(st); len(have) < m.events && !s.mayLoseEvent(st) {
			return fmt.Errorf("want %d events, have %q", m.events, have)
		}
		return nil
	})
}

// mayLoseEvent is true for the runc shim's delete event: it leaves without waiting for containerd to take that.
func (s *side) mayLoseEvent(st step) bool {
	return s.runtime == harness.StockRuntime && st.action == remove && st.process == initName && s.kind.pids != podPids
}

func (s *side) checkProcess(p *process) error {
	if p.phase == absent {
		return nil
	}
	i, newline := s.instances[p.name], "\n"
	if p.stdio == terminal {
		newline = "\r\n"
	}
	switch {
	case p.ran && s.Marks(s.mark(p.name)) == 0:
		return fmt.Errorf("has not run its %s", p.program)
	case p.ran && (!i.stdout.has(p.lastLine+newline) || !i.stderr.has(warning) || p.program == job && !i.stdout.has(farewell)):
		return fmt.Errorf("lacks output: it has %v and %v", &i.stdout, &i.stderr)
	case p.phase == stopped && (i.stdout.open || i.stderr.open):
		return fmt.Errorf("is %s, but its output has not ended", p.phase)
	case p.ended() && p.awaited && len(i.waited) == 0:
		return fmt.Errorf("is %s, but its Wait has not returned", p.phase)
	}
	return nil
}

// observe describes a side that has settled.
func (s *side) observe(st step, m *model) map[subject]string {
	arrived := s.events.All()
	events := s.describeEvents(st, arrived[s.eventsSeen:])
	s.eventsSeen = len(arrived)
	seen := map[subject]string{{ofEvents, initName}: strings.Join(events, "; ")}
	for _, hook := range hookNames {
		seen[subject{ofHooks, initName}] += fmt.Sprintf("%s=%d ", hook, s.Marks(s.mark(hook)))
	}
	for name, i := range s.instances {
		i.stdout.read()
		i.stderr.read()
		seen[subject{ofOutput, name}] = fmt.Sprintf("stdout=%v stderr=%v", &i.stdout, &i.stderr)
		// Nothing shows whether a Wait had reached the shim before its process was deleted.
		if m.processes[name].awaited && len(i.waited) > 0 {
			r := <-i.waited
			seen[subject{ofWait, name}] = reply{s.describeExit(name, r.response), r.err}.String()
		}
	}
	return seen
}

// newEvents describes the events that no step has compared yet.
func (s *side) newEvents(st step) []string {
	return s.describeEvents(st, s.events.All()[s.eventsSeen:])
}

// describeEvents keeps the order of a step's events, except where they have none.
func (s *side) describeEvents(st step, events []harness.Event) (list []string) {
	for _, e := range events {
		// The event that the runc shim does not wait for may also come after its step.
		if e.Topic == "/tasks/delete" && s.runtime == harness.StockRuntime && st.action != remove {
			continue
		}
		list = append(list, s.describeEvent(e))
	}
	// An exit that a thaw sets off races with the event of the thaw.
	if i := slices.Index(list, "resumed init"); i > 0 && st.action == resume {
		list = slices.Insert(slices.Delete(list, i, i+1), 0, "resumed init")
	}
	// Execs that end with their container do so in any order.
	isExecExit := func(e string) bool { return strings.HasPrefix(e, "exit ") && !strings.HasPrefix(e, "exit "+initName) }
	if first := slices.IndexFunc(list, isExecExit); first >= 0 {
		end := first
		for end < len(list) && isExecExit(list[end]) {
			end++
		}
		slices.Sort(list[first:end])
	}
	return list
}
