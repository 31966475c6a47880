package pod

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// The keys of the records that a keeper stores. An ID holds no slash. Tasks sort
// before their execs, and events in order.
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

// maxRecord bounds the stored form of one process. A commit holds one such record
// and a few copies of its strings, so it always fits into wire.MaxBody.
const maxRecord = 2 << 20

// checkSize refuses a process whose paths and names are too long to store.
func checkSize(record []byte) error {
	if len(record) > maxRecord {
		return fmt.Errorf("the process's stdio and names take %d bytes, and the limit is %d: %w", len(record), maxRecord, errdefs.ErrResourceExhausted)
	}
	return nil
}

func (t *task) commit(name string, items ...replay.Item) { t.pod.session.Commit(name, t.ID, items...) }

// save stores the process, and for init the task with it.
func (pr *process) save(c *replay.Commit) {
	if pr.isInit() {
		replay.Put(pr.recordKey(), state.Encode(&pr.task.Task))(c)
	} else {
		replay.Put(pr.recordKey(), state.Encode(pr.Process))(c)
	}
	c.Answers = append(c.Answers, pr.answers(pr.Status.Visible())...)
}

// erase removes the record of the process.
func (pr *process) erase(c *replay.Commit) {
	replay.Put(pr.recordKey(), nil)(c)
	c.Answers = append(c.Answers, pr.answers(false)...)
}

// restore loads the keeper's records. Events are last, since they may be about any process.
func (p *Pod) restore(records map[string][]byte) error {
	var keys, eventKeys []string
	for _, key := range slices.Sorted(maps.Keys(records)) {
		if strings.HasPrefix(key, eventPrefix+"/") {
			eventKeys = append(eventKeys, key)
		} else {
			keys = append(keys, key)
		}
	}
	var events []outbox.Event
	for _, key := range append(keys, eventKeys...) {
		if err := p.load(key, records[key], &events); err != nil {
			return fmt.Errorf("record %s: %w", key, err)
		}
	}
	for _, e := range events {
		p.ports.Events.Add(e)
	}
	return nil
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
			pr.setName(s.Name)
		}
		return err
	case parts[0] == eventPrefix && len(parts) == 3:
		envelope := new(types.Envelope)
		p.lastEvent, err = strconv.ParseUint(parts[1], 10, 64)
		err = errors.Join(err, proto.Unmarshal(value, envelope))
		*events = append(*events, p.event(key, parts[2], envelope, 0))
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

// resumeWork starts what the restored tasks need outside any request.
func (p *Pod) resumeWork() {
	for _, id := range slices.Sorted(maps.Keys(p.tasks)) {
		p.tasks[id].resumeWork()
	}
	for _, run := range slices.Sorted(maps.Keys(p.unreleased)) {
		p.retryRelease(p.unreleased[run])
	}
}

func (t *task) resumeWork() {
	if t.Unreserved && t.isVisible() {
		t.retryReserve(nil)
	}
	switch status := t.Init.Status; {
	case status == state.Tombstone:
		t.forgetWithBundle(true)
	case !status.Visible(): // Its Create or Delete goes on.
	case status == state.Recovered:
		t.watchRecovered()
	case status.Ended():
		t.background("check of the bundle", t.forgetIfDisowned)
		t.afterExit()
	default:
		t.background("memory watch", func(j *replay.Job) {
			t.watchMemory()
			t.checkOOM(j)
		})
		if t.OOM.KillSent {
			t.enforceKill()
		}
	}
}
