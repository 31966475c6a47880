// Package disk does the file system work of the server and of the delete command
// in a separate process, the worker.
//
// A mount or a write on a frozen or hung file system sleeps in a way that not
// even SIGKILL ends. Its process then never finishes dying, so its locks and
// sockets stay open and its parent's wait never returns. Nobody waits for the
// worker to end, and it holds nothing that others need.
//
// A stuck operation may complete at any later time, even after its server has
// been replaced. Three rules make that harmless:
//
//   - Operations on one area of one run are done one at a time, in order. A lock
//     extends this to the workers of earlier servers.
//   - An operation that builds something is dropped if its server has died before
//     it begins. The next server asks again if it is still wanted.
//   - An operation on a bundle first checks that the bundle is still its run's.
//
// Every operation is safe to repeat, whole or after any part of it.
package disk

import (
	"cmp"
	"encoding/json"
	"reflect"
	"slices"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// Op is an operation whose result is an R.
type Op[R any] interface{ run(*work) (R, error) }

// Done is the result of an operation that has nothing to tell.
type Done struct{}

// An area is a place whose disk can hang apart from the others.
type area string

const (
	inBundle area = "bundle"
	inRootfs area = "rootfs"
	inLedger area = "ledger"
	inLogs   area = "logs"
	// Work in these two needs no order among workers, and takes no lock.
	inPrograms    area = "programs"
	readingLedger area = "reading"
)

// effect says what becomes of an operation whose server has died before it begins.
type effect bool

const (
	builds   effect = true  // It is dropped.
	harmless effect = false // It only looks, cleans up or keeps an exit, and is done all the same.
)

// kinds has every operation. The names are for the wire, the log and failpoints.
var kinds = []*kind{
	define[Plan]("plan", inPrograms, harmless),
	define[Inspect]("inspect", inPrograms, harmless),
	define[BundleIsGone]("bundle.check", inPrograms, harmless),
	define[ViewDockerd]("dockerd.view", inPrograms, harmless),
	define[ForceDelete]("runtime.force-delete", inPrograms, harmless),

	define[SaveManifest]("manifest", inBundle, builds),
	define[WriteFile]("file.write", inBundle, builds),
	define[MakeFIFOs]("fifos", inBundle, builds),
	define[Remove]("file.remove", inBundle, harmless),
	define[CopyFile]("file.copy", inLogs, builds),
	define[Truncate]("file.truncate", inLogs, harmless),
	define[CreateLog]("log-file", inLogs, builds),
	define[Prepare]("prepare", inRootfs, builds),
	define[Unmount]("unmount", inRootfs, harmless),

	define[Reserve]("ledger.reserve", inLedger, builds),
	define[Update]("ledger.update", inLedger, builds),
	define[Finish]("ledger.finish", inLedger, harmless),
	define[Release]("ledger.release", inLedger, harmless),
	define[Upkeep]("ledger.upkeep", inLedger, harmless),
	define[NoteMount]("ledger.mount", readingLedger, harmless),
	define[Get]("ledger.get", readingLedger, harmless),
	define[Held]("ledger.held", readingLedger, harmless),
	define[Lost]("ledger.lost", readingLedger, harmless),
}

type kind struct {
	name   string
	area   area
	effect effect
	typ    reflect.Type
	run    func(w *work, op json.RawMessage) (any, error)
}

func define[O Op[R], R any](name string, area area, effect effect) *kind {
	return &kind{name, area, effect, reflect.TypeFor[O](), func(w *work, encoded json.RawMessage) (any, error) {
		var op O
		if err := json.Unmarshal(encoded, &op); err != nil {
			return nil, err
		}
		return op.run(w)
	}}
}

// Request is an Op for one task. One on a whole ledger needs only the task's LedgerDir.
type Request struct {
	Op   any
	Task state.Task
	Env  Env
}

// Env is what matters of the environment of the containerd that made a pod.
type Env struct {
	Path, Settings, Address string `json:",omitempty"`
}

func kindOf(op any) *kind {
	return kinds[slices.IndexFunc(kinds, func(k *kind) bool { return k.typ == reflect.TypeOf(op) })]
}

// NameOf returns an operation's name.
func NameOf(op any) string { return kindOf(op).name }

// Queue names the operations that are done one at a time.
func (r *Request) Queue() string { return queueName(kindOf(r.Op).area, &r.Task) }

func queueName(a area, t *state.Task) string { return string(a) + " " + cmp.Or(t.RunID, t.LedgerDir) }

// WritesLedger reports whether the operation may wait for the ledger's disk to flush.
func (r *Request) WritesLedger() bool { return kindOf(r.Op).area == inLedger }

// Builds reports whether the operation is dropped when its server dies before it begins.
func (r *Request) Builds() bool { return kindOf(r.Op).effect == builds }

// Reply is the outcome of a request.
type Reply struct {
	// Stalled marks an interim reply: the operation, or one before it, has taken
	// timeouts.DiskStall and is not done. The final reply follows when it is.
	Stalled bool            `json:"-"`
	Failure *state.Failure  `json:",omitempty"`
	Result  json.RawMessage `json:",omitempty"`
}

// NewReply returns the reply for what an operation has returned.
func NewReply(result any, err error) Reply {
	encoded, _ := json.Marshal(result) // No result has a value that JSON cannot hold.
	return Reply{Result: encoded, Failure: taskapi.Failure(err)}
}

// Outcome is the reverse of NewReply.
func Outcome[R any](r Reply) (result R, err error) {
	if err = json.Unmarshal(r.Result, &result); r.Failure != nil {
		err = r.Failure
	}
	return result, err
}
