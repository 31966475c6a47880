package wire

import "time"

// Welcome tells a keeper that the server has restored its pod.
type Welcome struct {
	Pid uint32
	// Rules replace the keeper's, unless there are none. Since version 2.
	Rules []MethodRule
}

func (*Welcome) kind() uint8 { return kindWelcome }
func (m *Welcome) fields() fieldList {
	return fieldList{1: &m.Pid, 2: list[MethodRule, *MethodRule]{&m.Rules}}
}

// Pong answers Ping.
type Pong struct{}

func (*Pong) kind() uint8       { return kindPong }
func (*Pong) fields() fieldList { return fieldList{} }

// Commit changes what the keeper stores and answers a call, all or nothing.
type Commit struct {
	Records  []Record // an empty value deletes
	Answers  []Answer // an empty response deletes
	Settled  []string // processes whose Exited need not be sent again
	Call     uint64   // if not zero, the call that Response answers
	Response []byte   // a ttrpc response
}

func (*Commit) kind() uint8 { return kindCommit }
func (m *Commit) fields() fieldList {
	return fieldList{1: list[Record, *Record]{&m.Records}, 2: list[Answer, *Answer]{&m.Answers}, 3: &m.Settled, 4: &m.Call, 5: &m.Response}
}

// Answer is a response that the keeper gives without asking the server.
type Answer struct {
	Method   string
	Payload  []byte // the request that it answers
	Response []byte
	While    string // if set, the answer holds until this process exits
}

func (m *Answer) fields() fieldList {
	return fieldList{1: &m.Method, 2: &m.Payload, 3: &m.Response, 4: &m.While}
}

// Run runs a command as the keeper's child, and answers when it has exited.
// Since version 5 its output is in append mode, so the command may open that again.
//
// Run, Launch and Signal happen once for each Call and Step: a repeat gets the
// first one's result, for as long as the call is unanswered. With Call zero
// nothing is remembered.
type Run struct {
	Call    uint64
	Step    string
	Path    string
	Args    []string // without the program's name
	Dir     string
	LogFile string        // read into the result, then removed
	Timeout time.Duration // zero for none
	// EndsWithServer has the command killed when the connection ends. It is for a Run with no Call. Since version 5.
	EndsWithServer bool
}

func (*Run) kind() uint8 { return kindRun }
func (m *Run) fields() fieldList {
	return fieldList{1: &m.Call, 2: &m.Step, 3: &m.Path, 4: &m.Args, 5: &m.Dir, 6: &m.LogFile, 7: &m.Timeout, 8: &m.EndsWithServer}
}

// Launch runs a command that leaves a process behind, and adopts that process.
// On failure nothing is kept.
type Launch struct {
	Run     Run
	Process string // the name by which later messages know it
	PidFile string // where the command writes the pid
	Journal string // if set, gets the Exited frame before the process is reaped
	Stdio   Stdio
	// Temporary are files to remove before the Result is sent. Since version 4.
	Temporary []string
	// Pin, if set, is a path whose file system stays busy until the process is released. Since version 5.
	Pin string
	// SpecFile, if set, is written with Spec first. If its directory, the spool directory or the
	// program is missing, the result is FaultMissing, and nothing has been done. Since version 5.
	SpecFile string
	Spec     []byte
}

func (*Launch) kind() uint8 { return kindLaunch }
func (m *Launch) fields() fieldList {
	return fieldList{1: &m.Run, 2: &m.Process, 3: &m.PidFile, 4: &m.Journal, 5: &m.Stdio, 6: &m.Temporary, 7: &m.Pin, 8: &m.SpecFile, 9: &m.Spec}
}

// Stdio says where a launched process reads and writes. An empty path is /dev/null.
type Stdio struct {
	Stdin          string // a FIFO
	Stdout, Stderr string // FIFOs, or files to append to
	ConsoleSocket  string // if set, the process has a terminal, whose master arrives here
	UID, GID       uint32 // the owner of the pipes
	SpoolDir       string
	SpoolLimit     int64 // bytes for each stream
	Logger         Logger

	// These hold for all spools of a node together. Since version 3.
	SpoolLockFile string // if set, the file whose locks count the spools against SpoolTotal
	SpoolTotal    int64  // bytes
	SpoolMinFree  int64  // bytes that spools leave free on their file system
}

func (m *Stdio) fields() fieldList {
	return fieldList{
		1:  &m.Stdin,
		2:  &m.Stdout,
		3:  &m.Stderr,
		4:  &m.ConsoleSocket,
		5:  &m.UID,
		6:  &m.GID,
		7:  &m.SpoolDir,
		8:  &m.SpoolLimit,
		9:  &m.Logger,
		10: &m.SpoolLockFile,
		11: &m.SpoolTotal,
		12: &m.SpoolMinFree,
	}
}

// Logger is a program that the keeper starts as the reader of the output FIFOs.
type Logger struct {
	Path       string // empty for none
	Args, Env  []string
	MustSignal bool // closing the ready descriptor is not enough: it must write a byte
}

func (m *Logger) fields() fieldList {
	return fieldList{1: &m.Path, 2: &m.Args, 3: &m.Env, 4: &m.MustSignal}
}

// Interrupt kills the commands that are running for a call. For a Launch, and in
// version 1 for a Run too, it kills the command's whole process group.
type Interrupt struct {
	Call uint64
}

func (*Interrupt) kind() uint8         { return kindInterrupt }
func (m *Interrupt) fields() fieldList { return fieldList{1: &m.Call} }

// Signal signals a launched process, unless it has exited.
type Signal struct {
	Call    uint64
	Step    string
	Process string
	Signal  uint32
}

func (*Signal) kind() uint8 { return kindSignal }
func (m *Signal) fields() fieldList {
	return fieldList{1: &m.Call, 2: &m.Step, 3: &m.Process, 4: &m.Signal}
}

// Sample names files to read at the moment that a process exits.
type Sample struct {
	Process string
	Files   []string
}

func (*Sample) kind() uint8         { return kindSample }
func (m *Sample) fields() fieldList { return fieldList{1: &m.Process, 2: &m.Files} }

// Resize sets the size of a process's terminal, if it has one.
type Resize struct {
	Process       string
	Width, Height uint32
}

func (*Resize) kind() uint8         { return kindResize }
func (m *Resize) fields() fieldList { return fieldList{1: &m.Process, 2: &m.Width, 3: &m.Height} }

// CloseStdin lets a process's input end when its client's does.
type CloseStdin struct {
	Process string
}

func (*CloseStdin) kind() uint8         { return kindCloseStdin }
func (m *CloseStdin) fields() fieldList { return fieldList{1: &m.Process} }

// Seal ends a process's output after what has been written so far, although
// others may still hold it open.
type Seal struct {
	Process string
	// CutAfter, if set, is how long a reader may go on with spooled output. The rest is dropped. Since version 5.
	CutAfter time.Duration
}

func (*Seal) kind() uint8         { return kindSeal }
func (m *Seal) fields() fieldList { return fieldList{1: &m.Process, 2: &m.CutAfter} }

// Release kills a process if need be, and forgets it. It answers when the output
// has reached its reader, or the reader is gone or stalled, and the logger has ended.
type Release struct {
	Process string
}

func (*Release) kind() uint8         { return kindRelease }
func (m *Release) fields() fieldList { return fieldList{1: &m.Process} }

// Measure asks how much output is spooled.
type Measure struct{}

func (*Measure) kind() uint8       { return kindMeasure }
func (*Measure) fields() fieldList { return fieldList{} }

// Flush answers when the readers that are there have all of a process's output
// so far, or have made no progress for Stall, or after Limit.
type Flush struct {
	Process      string
	Stall, Limit time.Duration
	// ExpectReaders also waits for the output of streams that have no reader yet.
	ExpectReaders bool
}

func (*Flush) kind() uint8 { return kindFlush }
func (m *Flush) fields() fieldList {
	return fieldList{1: &m.Process, 2: &m.Stall, 3: &m.Limit, 4: &m.ExpectReaders}
}

// ShuttingDown tells a keeper that the server itself has just got SIGTERM. A
// keeper that gets one at about the same time concludes that the machine is
// shutting down. Since version 2.
type ShuttingDown struct{}

func (*ShuttingDown) kind() uint8       { return kindShuttingDown }
func (*ShuttingDown) fields() fieldList { return fieldList{} }

// Relisten makes the keeper create its socket file again, and the directory, if
// they are gone. It fails if another live process listens at that path. The
// keeper does the same at every Welcome. Since version 2.
type Relisten struct{}

func (*Relisten) kind() uint8       { return kindRelisten }
func (*Relisten) fields() fieldList { return fieldList{} }

// CountUnread asks how much of a process's output the readers of its FIFOs have yet to get. Since version 3.
type CountUnread struct{ Process string }

func (*CountUnread) kind() uint8         { return kindCountUnread }
func (m *CountUnread) fields() fieldList { return fieldList{1: &m.Process} }

// AwaitOutput answers when a process's output has ended and readers have all of
// it, or the process has been released. Since version 3.
type AwaitOutput struct{ Process string }

func (*AwaitOutput) kind() uint8         { return kindAwaitOutput }
func (m *AwaitOutput) fields() fieldList { return fieldList{1: &m.Process} }

// CheckShutdown answers when the keeper has judged every SIGTERM so far. If the
// machine is shutting down, Terminating has been sent by then. Since version 5.
type CheckShutdown struct {
	// InUnit says that systemd can stop the container without signalling the keeper, which should therefore ask it.
	InUnit bool
}

func (*CheckShutdown) kind() uint8         { return kindCheckShutdown }
func (m *CheckShutdown) fields() fieldList { return fieldList{1: &m.InUnit} }
