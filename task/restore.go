package task

import (
	"bufio"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/api/types"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// The keys of the records that a keeper stores. An ID holds no slash. Keys sort
// as they must be restored: tasks before their execs, and events in order.
//
//	container/<id>            a state.Task
//	event/<sequence>/<id>     a containerd.types.Envelope
//	exec/<id>/<exec id>       a state.Process
//	unreleased/<run id>       a deleted state.Task that the ledger has yet to take
const (
	taskPrefix       = "container"
	eventPrefix      = "event"
	execPrefix       = "exec"
	unreleasedPrefix = "unreleased"
)

var errRestore = errors.New("cannot restore the pod")

func (pr *process) recordKey() string {
	if pr.isInit() {
		return taskPrefix + "/" + pr.task.ID
	}
	return execPrefix + "/" + pr.task.ID + "/" + pr.ExecID
}

func unreleasedKey(s *state.Task) string { return unreleasedPrefix + "/" + s.RunID }

func eventKey(sequence uint64, id string) string {
	return fmt.Sprintf("%s/%020d/%s", eventPrefix, sequence, id)
}

// restore reads the keeper's account of the pod and takes up its work. If the
// records cannot be read, the keeper is not welcomed and no call is answered:
// it keeps everything for a server that can read them.
func (p *pod) restore(r *bufio.Reader) error {
	records := map[string][]byte{}
	var exits []*wire.Exited
	var calls []*wire.Call
	for synced := false; !synced; {
		frame, err := wire.ReadFrame(r)
		if err != nil {
			return err
		}
		switch m := frame.Message.(type) {
		case *wire.Record:
			records[m.Key] = m.Value
		case *wire.Exited:
			exits = append(exits, m)
		case *wire.Call:
			calls = append(calls, m)
		case *wire.Synced:
			synced = true
		}
	}

	events, err := p.load(records)
	if err != nil {
		return err
	}
	p.restored.Store(true)
	p.keeper.Send(&wire.Welcome{Pid: uint32(os.Getpid())})

	for _, e := range events {
		p.service.outbox.Add(e)
	}
	var ended []*process
	for _, exit := range exits {
		if pr := p.noteExit(exit); pr != nil {
			ended = append(ended, pr)
		}
	}
	p.mu.Lock()
	for _, t := range p.tasks {
		p.work.Go(t.resume)
	}
	p.mu.Unlock()
	for _, c := range calls {
		p.dispatch(c)
	}
	for _, pr := range ended {
		p.work.Go(pr.settle)
	}
	return nil
}

func (p *pod) load(records map[string][]byte) ([]outbox.Event, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var events []outbox.Event
	for _, key := range slices.Sorted(maps.Keys(records)) {
		var err error
		switch parts := strings.Split(key, "/"); {
		case parts[0] == taskPrefix:
			var s *state.Task
			if s, err = state.Decode[state.Task](records[key]); err == nil {
				p.addTask(s)
			}
		case parts[0] == execPrefix && len(parts) == 3 && p.tasks[parts[1]] != nil:
			var s *state.Process
			if s, err = state.Decode[state.Process](records[key]); err == nil {
				t := p.tasks[parts[1]]
				t.execs[s.ExecID] = &process{Process: s, task: t}
			}
		case parts[0] == eventPrefix && len(parts) == 3:
			envelope := new(types.Envelope)
			p.lastEvent, err = strconv.ParseUint(parts[1], 10, 64)
			err = errors.Join(err, proto.Unmarshal(records[key], envelope))
			events = append(events, p.event(key, parts[2], envelope))
		case parts[0] == unreleasedPrefix:
			var s *state.Task
			if s, err = state.Decode[state.Task](records[key]); err == nil {
				p.insistOnRelease(p.service.newRecorder(s), s)
			}
		default:
			err = errors.New("unknown kind of record")
		}
		if err != nil {
			return nil, fmt.Errorf("%w: record %s: %w", errRestore, key, err)
		}
	}
	return events, nil
}

// resume takes up what an earlier server did for the task outside any call.
func (t *task) resume() {
	v := t.init.view()
	switch {
	case v.now.Status == state.Stopped:
		if !v.owner.Recorded {
			t.recordExit(v.owner)
		}
		t.forgetIfDisowned()
	case v.now.Status != state.Creating && v.now.Status != state.Deleted:
		t.watchMemory()
		t.catchUpOnOOM()
	}
}
