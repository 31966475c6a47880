// Package limits holds every time limit of the keeper process. Each one names the
// outside deadline or the fault that it serves. An idle keeper sets no timer.
package limits

import (
	"time"

	"github.com/sandboxshim/sandboxshim/internal/sys/backoff"
)

// Grace lets another party finish by itself: a logger at the end of its input before it gets SIGTERM, the
// last output of a stream that Drain has ended, and containerd's Delete after the last exit of a shutdown.
const Grace = 250 * time.Millisecond

// Checks returns the pauses between looks while a call waits. The kernel has no event for an empty pipe or a new parent.
func Checks() backoff.Pauses { return backoff.New(100*time.Microsecond, 10*time.Millisecond) }

// IdleChecks is Checks for a FIFO whose last output no call waits for.
func IdleChecks() backoff.Pauses { return backoff.New(100*time.Microsecond, time.Second) }

// containerd's connections.
const (
	// ClientWait is how long a keeper with no task stays for a connection that a
	// start command has announced, or for one that is still open after another's
	// Shutdown. containerd may die before it connects, and it leaks the connection
	// of a task that it fails to load. It gives that load 5 s.
	ClientWait = 10 * time.Second
)

// The heartbeat. A server that owes the keeper something and stays silent is
// replaced after a number of beats. Counting beats instead of time spares the
// server when the whole machine was paused.
const (
	// Heartbeat is short enough for two beats and a new server to fit into the
	// 2 s that containerd gives State.
	Heartbeat = 500 * time.Millisecond
	// StoppedBeats applies to a server that is stopped by a signal, that was
	// killed and cannot finish dying, or whose socket has been removed.
	StoppedBeats = 2
	// AsleepBeats applies to a server with no thread that runs or waits for a CPU.
	// It fits into the 5 s that a starting containerd gives each shim. Any other
	// process may hold the server's lock as long, before the keeper replaces the directory.
	AsleepBeats = 7
	// BusyBeats applies to any other server. Killing one that is only short of CPU
	// makes every keeper reconnect, which leaves the next server shorter of it.
	BusyBeats = 17 * AsleepBeats
	// ReadBeforeKill lets the keeper read what a server sent just before it fell asleep.
	ReadBeforeKill = 20 * time.Millisecond
)

// ServerStarts returns the pauses between attempts to reach or start a server, which may fail every time.
func ServerStarts() backoff.Pauses { return backoff.New(2*time.Millisecond, time.Second) }

// Reconnects returns the pauses after a live server has closed the connection,
// as it does after a panic. State's 2 s leave room for several.
func Reconnects() backoff.Pauses { return backoff.New(2*time.Millisecond, 250*time.Millisecond) }

// ServerExit returns the pauses between checks whether a dying server is stuck in the kernel. Thousands of
// keepers that checked sooner, or tried for its lock, would starve it of the CPU that it needs to release that.
func ServerExit() backoff.Pauses { return backoff.New(StoppedBeats*Heartbeat, BusyBeats*Heartbeat) }

// Child processes.
const (
	// Handover is how long a launched process may take to become the keeper's child, and its terminal
	// to arrive. A helper of the runtime can outlive the runtime, and is its parent until then.
	Handover = 5 * time.Second
	// ExitFile is how long an exit waits for its samples to be read, and again for
	// its journal to be written, on a file system that has stalled. Each normally
	// takes microseconds. The pod's other exits wait meanwhile.
	ExitFile = time.Second
)

// Streams.
const (
	// Drain is how long the children of a deleted process may go on writing, and
	// how long its output may then stand still. The runc shim waits as long in
	// Delete before it closes the pipes.
	Drain = 10 * time.Second
	// IdleReader replaces Drain where the runc shim would not wait at all: for a reader
	// whose FIFO holds all the rest, and for a logger. CRI gives Delete only 10 s.
	IdleReader = 500 * time.Millisecond
	// StreamRetry follows a full disk, or a lack of descriptors.
	StreamRetry = time.Second
)

// Logging binaries.
const (
	// LoggerTerm is the time from SIGTERM to SIGKILL, as under the runc shim.
	LoggerTerm = 12 * time.Second
)

// LoggerRestarts returns the pauses before a logger that has quit is started again, since it may quit every time.
func LoggerRestarts() backoff.Pauses { return backoff.New(100*time.Millisecond, 5*time.Second) }

// Shutdown of the machine. systemd sends SIGKILL 90 s after SIGTERM.
const (
	// SignalPair is how far apart the keeper's SIGTERM and the server's may be, to
	// count as one that init has sent to every process.
	SignalPair = 10 * time.Second
	// AskSystemd bounds the question whether systemd is stopping, which a broken one may never answer.
	AskSystemd = 5 * time.Second
	// AskSystemdAgain lets systemd finish signalling the unit, after that has killed the question too.
	AskSystemdAgain = 100 * time.Millisecond
	// LastOutput is how long a stalled reader may hold up the shutdown after the last exit.
	LastOutput = 2 * time.Second
)
