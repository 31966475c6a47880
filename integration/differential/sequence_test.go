package differential

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// A sequence is the run of one seed under both shims.
type sequence struct {
	generator
	stock, ours *side
	transcript  strings.Builder
	steps       int
	// met has the names of the listed differences that showed.
	met map[string]bool
}

func newSequence(n *node, seed uint64) *sequence {
	random := rand.New(rand.NewPCG(seed, 0))
	k := drawKind(random)
	newSide := func(name, runtime string) *side {
		id := fmt.Sprintf("%s-%d", name, seed)
		return &side{node: n, id: id, runtime: runtime, kind: k, instances: map[string]*instance{}, events: n.Events.Follow(id)}
	}
	q := &sequence{
		generator: generator{random: random, model: newModel(k, n.CgroupV2())},
		stock:     newSide("stock", harness.StockRuntime),
		ours:      newSide("ours", version.RuntimeName),
		met:       map[string]bool{},
	}
	fmt.Fprintf(&q.transcript, "container: %v\n", k)
	return q
}

// run stops at the first difference that is not listed.
func (q *sequence) run(ctx context.Context) error {
	if err := q.onBothSides(func(s *side) error { return s.setUp(ctx) }); err != nil {
		return err
	}
	for st, more := q.next(); more; st, more = q.next() {
		if err := q.take(ctx, st); err != nil {
			return err
		}
	}
	if err := q.onBothSides(func(s *side) error { return s.tearDown(ctx) }); err != nil || q.model.over {
		return err
	}
	// An event too many may have come after its step.
	if err := q.stock.SyncEvents(ctx); err != nil {
		return err
	}
	return q.judge(mismatch{subject: subject{ofEvents, initName}}, strings.Join(q.stock.newEvents(step{}), "; "), strings.Join(q.ours.newEvents(step{}), "; "))
}

// take makes one step on both sides, and compares all that follows.
func (q *sequence) take(ctx context.Context, st step) error {
	m := q.model
	q.steps++
	situation := mismatch{step: st, before: *m.processes[st.process], kind: m.kind, paused: m.paused, forgotten: m.forgotten}
	var stock, ours reply
	var calls sync.WaitGroup
	calls.Go(func() { stock = q.stock.take(ctx, st, situation.before) })
	ours = q.ours.take(ctx, st, situation.before)
	calls.Wait()
	fmt.Fprintf(&q.transcript, "%3d. %v -> %v\n", q.steps, st, stock)
	situation.subject, situation.ourReply = subject{ofReply, st.process}, ours
	if err := q.judge(situation, stock.String(), ours.String()); err != nil {
		return fmt.Errorf("%w\n  the runc shim's error: %v\n  our error:             %v", err, stock.err, ours.err) //nolint:errorlint // They are only quoted.
	}
	if st.fault == fails && stock.err != nil && ours.err == nil {
		// We did without the runtime. The runc shim catches up once that works again.
		st.fault = ""
		stock = q.stock.take(ctx, st, situation.before)
		fmt.Fprintf(&q.transcript, "     %v, again for the runc shim -> %v\n", st, stock)
	}

	m.apply(st, stock)
	if err := q.onBothSides(func(s *side) error { return s.settle(ctx, st, m) }); err != nil {
		return err
	}
	theirView, ourView := q.stock.observe(st, m), q.ours.observe(st, m)
	var failures []error
	for _, a := range []aspect{ofEvents, ofHooks, ofOutput, ofWait} {
		for _, name := range processNames {
			situation.subject, situation.after = subject{a, name}, *m.processes[name]
			failures = append(failures, q.judge(situation, theirView[situation.subject], ourView[situation.subject]))
		}
	}
	for _, p := range m.processes {
		p.awaited = p.awaited && !p.ended()
	}
	return errors.Join(failures...)
}

// judge passes two descriptions that are the same, or whose difference is listed.
func (q *sequence) judge(m mismatch, stock, ours string) error {
	if m.stock, m.ours = stock, ours; stock == ours {
		return nil
	}
	for _, d := range differences {
		if d.covers(m) {
			q.met[d.name] = true
			return nil
		}
	}
	return fmt.Errorf("%s of %s:\n  the runc shim: %s\n  ours:          %s", m.aspect, m.process, stock, ours)
}

func (q *sequence) onBothSides(do func(*side) error) error {
	var failures [2]error
	var sides sync.WaitGroup
	for i, s := range []*side{q.stock, q.ours} {
		sides.Go(func() {
			if err := do(s); err != nil {
				failures[i] = fmt.Errorf("under %s: %w", s.runtime, err)
			}
		})
	}
	sides.Wait()
	return errors.Join(failures[:]...)
}
