package pod

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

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

func (pr *process) recordKey() string {
	if pr.isInit() {
		return taskPrefix + "/" + pr.task.ID
	}
	return execPrefix + "/" + pr.task.ID + "/" + pr.ExecID
}

func unreleasedKey(t *state.Task) string { return unreleasedPrefix + "/" + t.RunID }

func eventKey(sequence uint64, id string) string {
	return fmt.Sprintf("%s/%020d/%s", eventPrefix, sequence, id)
}

// backlog is a keeper's account of its pod.
type backlog struct {
	records map[string][]byte
	exits   []*wire.Exited
	calls   []*wire.Call
}

func (p *Pod) collect(message wire.Message) {
	switch m := message.(type) {
	case *wire.Record:
		p.backlog.records[m.Key] = m.Value
	case *wire.Exited:
		p.backlog.exits = append(p.backlog.exits, m)
	case *wire.Call:
		p.backlog.calls = append(p.backlog.calls, m)
	case *wire.Synced:
		p.restore()
	}
}

// restore takes up the pod's work. If the records cannot be read, the keeper is
// not welcomed and no call is answered. It keeps everything for a server that can read them.
func (p *Pod) restore() {
	b := p.backlog
	var events []outbox.Event
	// Events are restored last, since they may be about any process.
	keys := slices.Sorted(maps.Keys(b.records))
	isEvent := func(key string) bool { return strings.HasPrefix(key, eventPrefix+"/") }
	eventKeys := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !isEvent(key) })
	for _, key := range append(slices.DeleteFunc(keys, isEvent), eventKeys...) {
		if err := p.load(key, b.records[key], &events); err != nil {
			p.ports.Log.WithError(err).Errorf("cannot restore the pod of keeper %d: record %s", p.keeper.Pid, key)
			p.ports.Keeper.Close()
			return
		}
	}
	p.backlog = nil
	p.send(&wire.Welcome{Pid: uint32(os.Getpid()), Rules: wire.TaskRules()})

	for _, e := range events {
		p.ports.Events.Add(e)
	}
	for _, exit := range b.exits {
		p.noteExit(exit, true)
	}
	for _, call := range b.calls {
		p.receive(call, true)
	}
	for _, id := range slices.Sorted(maps.Keys(p.tasks)) {
		p.resumeBackgroundWork(p.tasks[id])
	}
	for _, run := range slices.Sorted(maps.Keys(p.unreleased)) {
		p.retryRelease(p.unreleased[run], true)
	}
}

func (p *Pod) load(key string, value []byte, events *[]outbox.Event) (err error) {
	switch parts := strings.Split(key, "/"); {
	case parts[0] == taskPrefix:
		s, err := state.Decode[state.Task](value)
		if err == nil {
			p.addTask(s)
		}
		return err
	case parts[0] == execPrefix && len(parts) == 3 && p.tasks[parts[1]] != nil:
		s, err := state.Decode[state.Process](value)
		if err == nil {
			pr := &process{Process: s, task: p.tasks[parts[1]]}
			pr.task.execs[s.ExecID] = pr
			p.setName(pr, s.Name)
		}
		return err
	case parts[0] == eventPrefix && len(parts) == 3:
		envelope := new(types.Envelope)
		p.lastEvent, err = strconv.ParseUint(parts[1], 10, 64)
		err = errors.Join(err, proto.Unmarshal(value, envelope))
		*events = append(*events, p.event(key, parts[2], envelope, time.Time{}))
		return err
	case parts[0] == unreleasedPrefix:
		s, err := state.Decode[state.Task](value)
		if err == nil {
			s.LockFile, p.unreleased[s.RunID] = p.ports.LockFile, s
		}
		return err
	}
	return errors.New("unknown kind of record")
}

// resumeBackgroundWork resumes what an earlier server did for a task outside any request.
func (p *Pod) resumeBackgroundWork(t *task) {
	switch {
	case t.isTombstone():
		p.forgetWithBundle(t, true)
	case !t.Init.Status.Visible():
	case t.IsRecovered():
		p.watchRecovered(t, true)
	case t.init.ended():
		p.afterExit(t, true)
	default:
		p.background("memory watch", &t.Task, true, func(j *job) {
			j.watchMemory(t)
			j.catchUpOnOOM(t)
		})
		if t.OOM.KillSent {
			p.enforceKill(t, true)
		}
	}
}
