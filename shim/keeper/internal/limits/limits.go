// Package limits holds every time limit of the keeper process. Each one names the
// outside deadline or the fault that it serves. An idle keeper sets no timer.
package limits

import "time"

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
	// StoppedBeats applies to a server that is stopped by a signal, or that was
	// killed and cannot finish dying.
	StoppedBeats = 2
	// AsleepBeats applies to a server with no thread that runs or waits for a CPU.
	// It fits into the 5 s that a starting containerd gives each shim.
	AsleepBeats = 7
	// BusyBeats applies to any other server. Killing one that is only short of CPU
	// makes every keeper reconnect, which leaves the next server shorter of it.
	BusyBeats = 17 * AsleepBeats
	// ReadBeforeKill lets the keeper read what a server sent just before it fell asleep.
	ReadBeforeKill = 20 * time.Millisecond
)

// Connecting to a server.
const (
	// MinRetry and MaxRetry bound the growing pause between attempts to reach or
	// start a server, which may fail every time.
	MinRetry = 2 * time.Millisecond
	MaxRetry = time.Second
	// MaxReconnectPause bounds the growing pause after a live server has closed the
	// connection, as it does after a panic. State's 2 s leave room for several.
	MaxReconnectPause = 250 * time.Millisecond
	// ServerExit is how long a dying server gets to release its lock. A thousand
	// keepers that tried for the lock meanwhile would starve it of CPU.
	ServerExit = time.Second
	// ServerExitCheck is when the keeper first checks whether a dying server is
	// stuck in the kernel, so that waiting for it is of no use.
	ServerExitCheck = 100 * time.Millisecond
	// MissingSocket is how long a server may hold its lock without a socket, as
	// after somebody has removed the file, before it is replaced.
	MissingSocket = time.Second
)

// Child processes.
const (
	// Handover is how long a launched process may take to become the keeper's child.
	// A helper of the runtime can outlive the runtime, and is its parent until then.
	Handover = 5 * time.Second
	// HandoverCheck is the interval of the checks, since the kernel announces no new parent.
	HandoverCheck = 5 * time.Millisecond
	// ExitFile is how long an exit waits for its samples to be read, and again for
	// its journal to be written, on a file system that has stalled. Each normally
	// takes microseconds. The pod's other exits wait meanwhile.
	ExitFile = time.Second
	// ConsoleMaster is the wait for a terminal from a runtime that exited without sending one.
	ConsoleMaster = 5 * time.Second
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
	// DrainSlack lets the last output move when Drain has ended the stream.
	DrainSlack = 250 * time.Millisecond
	// StreamRetry follows a full disk, or a lack of descriptors.
	StreamRetry = time.Second
	// The kernel has no event for an empty pipe, so a FIFO whose reader has yet to
	// take the last output is checked at growing intervals. They start at
	// MinEmptyCheck, and end at MaxEmptyCheck while a call waits for the result
	// and at IdleEmptyCheck otherwise.
	MinEmptyCheck  = 100 * time.Microsecond
	MaxEmptyCheck  = 10 * time.Millisecond
	IdleEmptyCheck = time.Second
)

// Logging binaries.
const (
	// LoggerExit lets a logger finish at the end of its input, before it gets SIGTERM.
	LoggerExit = 250 * time.Millisecond
	// LoggerTerm is the time from SIGTERM to SIGKILL, as under the runc shim.
	LoggerTerm = 12 * time.Second
	// MinLoggerPause and MaxLoggerPause bound the growing pause before a logger
	// that has quit is started again, since it may quit every time.
	MinLoggerPause = 100 * time.Millisecond
	MaxLoggerPause = 5 * time.Second
)

// Shutdown of the machine. systemd sends SIGKILL 90 s after SIGTERM.
const (
	// SignalPair is how far apart the keeper's SIGTERM and the server's may be, to
	// count as one that init has sent to every process.
	SignalPair = 10 * time.Second
	// AskSystemd bounds the question whether systemd is stopping, which a broken one may never answer.
	AskSystemd = 5 * time.Second
	// AskSystemdAgain lets systemd finish signalling the unit, after that has killed the question too.
	AskSystemdAgain = 100 * time.Millisecond
	// Shutdown outlasts systemd's 90 s. If the keeper lives that long, there was no shutdown.
	Shutdown = 2 * time.Minute
	// LastCalls is how long the keeper stays after the last exit, for containerd
	// to hear of it and delete the task.
	LastCalls = 250 * time.Millisecond
	// LastOutput is how long a stalled reader may then hold up the shutdown.
	LastOutput = 2 * time.Second
)
