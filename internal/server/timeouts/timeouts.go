// Package timeouts holds the time limits of the server and of the shim's delete
// command. Each names the outside deadline or the fault that it serves.
package timeouts

import (
	"time"

	"github.com/sandboxshim/sandboxshim/internal/sys/backoff"
)

// Waits of every part.
const (
	// Poll is the pause between looks at something that gives no notice: a runtime whose start command has not
	// returned, a disk worker that owes a result, a dockerd that is starting, and the last work of an idle server.
	Poll = 100 * time.Millisecond
	// KeeperReply is how long a keeper may take over an answer that it has ready.
	KeeperReply = 250 * time.Millisecond
	// KillEffect is how long a container's process may outlive a SIGKILL before it is taken to be frozen or in state D.
	KillEffect = 250 * time.Millisecond
	// Settling is how long to wait for an exit that is being noted or recorded. It fits into the 2 s that containerd gives State.
	Settling = 500 * time.Millisecond
	// Stuck ends the wait for what is normally over at once, but may never be: the death of a killed
	// runtime or of a keeper that has hung up, containerd's exit, a keeper's status, and the request ahead of a Kill.
	Stuck = time.Second
)

// Requests.
const (
	// Abandoned is how long a change may go on after containerd has gone away.
	// Most finish, and containerd finds the result when it returns.
	Abandoned = 10 * time.Second
	// DeleteQueued is how long a Delete waits behind a request that may be stuck, before it cancels that.
	DeleteQueued = 2 * time.Second
	// DeleteReply is kept back from a Delete's deadline, so that the caller hears
	// the outcome. CRI allows 10 s, and says 255 for a task that vanished unheard.
	DeleteReply = 500 * time.Millisecond
	// BundleCheck is the pause between looks at a deleted task's bundle, in case inotify cannot tell of its removal.
	BundleCheck = 5 * time.Second
	// ContainerInfo is how long a Create waits for containerd, which is its caller, to describe the container.
	ContainerInfo = 2 * time.Second
)

// The OCI runtime and containers.
const (
	// CleanUp is how long the server waits for a clean-up that may be stuck, or for execs that may be in state D.
	CleanUp = 5 * time.Second
	// Leftover ends a run of the runtime that nobody waits for any more. A hung
	// one would otherwise keep its keeper alive for ever.
	Leftover = 10 * time.Minute
	// OOMPoll is the pause between readings of a cgroup's OOM kills after a memory event.
	OOMPoll = 50 * time.Millisecond
)

// Output and events.
const (
	// ReaderFlush is how long Wait's reply is held for a reader, since ctr and
	// nerdctl stop reading when it comes. ReaderStall is the same without progress.
	ReaderFlush = 2 * time.Second
	ReaderStall = time.Second
	// Drain is how long Delete waits for a slow reader. The runc shim allows 10 s.
	Drain = 20 * time.Second
	// EventFlush is how long Delete waits for a containerd that takes no events. They stay queued.
	EventFlush = 2 * time.Second
	// Subscribers is how long a backlog of events is held after containerd's
	// return. containerd keeps no events, so one sent before its clients are back is lost.
	Subscribers = 2 * time.Second
	// DaemonLoad is how long containerd is taken to need from its start to its listening, unless a server sees that happen.
	DaemonLoad = 5 * time.Second
	// DeletedEvents is how long the events of a deleted task are kept, however many there are. The runc shim tries for about as long.
	DeletedEvents = 15 * time.Second
	// CRIDrain is how long a starting CRI may read the output of a recovered task. After 10 s it calls the container unknown.
	CRIDrain = 5 * time.Second
	// DockerDrain is how long dockerd may go on reading a spool once it has heard of the exit.
	// It must call Delete within 30 s, does so only at the end of the output, and never tries again.
	DockerDrain = 25 * time.Second
	// DockerReconnect is how long after containerd's return a running dockerd may still be unsubscribed.
	// Docker 29 backs off for up to 72 s, with gRPC's jitter, and a repeat must follow that.
	DockerReconnect = 90 * time.Second
	// DockerRepeat is the pause between copies of an exit that dockerd has not collected.
	// Docker 26 acts on every copy, so one that has heard must have called Delete by then.
	DockerRepeat = 10 * time.Second
)

// Disks.
const (
	// DiskStall is how long a client is kept waiting for the ledger's disk. A salvage keeps as much of its time for that.
	DiskStall = time.Second
	// WorkerStart is how long a worker may take to start on a busy machine before
	// that time counts as the disk's.
	WorkerStart = 3 * time.Second
	// Upkeep keeps the ledger's upkeep, and the check of a stopped task's bundle, off
	// the path of the request that prompts it. It also lets many deletions share one upkeep.
	Upkeep = time.Second
	// WorkerIdle is how long after its last operation the disk worker gives its spare memory back.
	WorkerIdle = time.Second
)

// A lost keeper.
const (
	// DeleteCommand fits into the 5 s after which containerd kills the delete command.
	DeleteCommand = 4 * time.Second
	// Salvage is the same for a server, which nobody waits for, and leaves time for slow hooks.
	Salvage = 30 * time.Second
	// BundleToCreate is how long after containerd has made a task's work directory
	// its Create may come. It keeps a run that an earlier release recorded from being
	// matched with the directory of a later task, made while the clock was far behind.
	BundleToCreate = 10 * time.Minute
)

// The server's process.
const (
	// Linger saves a start of the server for each of a series of short containers.
	Linger = 2 * time.Second
	// LastLinger replaces Linger at shutdown, when the server stays only to let the last writes finish.
	LastLinger = 200 * time.Millisecond
	// Repair is the pause before a removed file is put back. Doing that at once would make an rm -r fail.
	Repair = 300 * time.Millisecond
	// Hello is how long a new connection may stay silent.
	Hello = time.Minute
	// SameShutdown is how long after its SIGTERM the server still tells a keeper that connects.
	SameShutdown = 5 * time.Second
	// SignalSpread is how much later than a container its keeper, the server and containerd may act on a shutdown's SIGTERM.
	SignalSpread = 250 * time.Millisecond
	// ShortLife is the life of a server that counts as part of a crash loop.
	ShortLife = 250 * time.Millisecond
	// CrashRetry is the pause before work is replayed, for each crash that it has
	// caused. Other pods are served meanwhile.
	CrashRetry = 250 * time.Millisecond
	// CrashMemory is how long a crash is held against a piece of work, so that
	// chance kills do not add up against a Wait that lasts for weeks.
	CrashMemory = 10 * time.Minute
)

// DiskRetries returns the pauses before a failed ledger write is tried again.
func DiskRetries() backoff.Pauses { return backoff.New(100*time.Millisecond, 2*time.Second) }

// EventRetries returns the pauses after containerd has refused a connection or an event.
func EventRetries() backoff.Pauses { return backoff.New(10*time.Millisecond, 500*time.Millisecond) }

// CrashLoop returns the pauses of servers that start in a crash loop. A keeper kills a server that sleeps for 3.5 s.
func CrashLoop() backoff.Pauses { return backoff.New(20*time.Millisecond, time.Second) }
