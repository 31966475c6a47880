package wire

import "time"

// Version is the protocol version that this build's keeper speaks.
const Version = 1

// The ttrpc service that the keeper answers itself.
const (
	KeeperService = "io.containerd.sandbox.keeper.v1"
	// MethodJoin makes the keeper stay for a connection that is about to come.
	MethodJoin = "Join"
)

// ServerEnv is the variable in which a keeper gets the server's command line, an
// argument to a line. Among the keeper's own arguments it would make the two
// look alike to pgrep and pkill.
const ServerEnv = "SANDBOX_SHIM_SERVER"

// MethodProbe stands for the Pids call with which a starting containerd decides
// whether to keep a task: one that follows only Connect on its connection.
const MethodProbe = "Probe"

// Hello opens a keeper's connection.
type Hello struct {
	Protocol  uint32
	Version   string
	Namespace string
	Group     string
	Socket    string   // where containerd reaches the keeper
	Env       []string // what the keeper's children get
	Debug     bool
}

func (*Hello) kind() uint8 { return kindHello }
func (m *Hello) fields() []any {
	return []any{&m.Protocol, &m.Version, &m.Namespace, &m.Group, &m.Socket, &m.Env, &m.Debug}
}

// Record is a piece of the server's state. The keeper does not look inside.
type Record struct {
	Key   string
	Value []byte
}

func (*Record) kind() uint8     { return kindRecord }
func (m *Record) fields() []any { return []any{&m.Key, &m.Value} }

// Exited reports the end of a launched process.
type Exited struct {
	Process    string
	Pid        uint32
	WaitStatus uint32
	UnixNano   int64
	CPUTime    time.Duration
	MaxRSS     uint64   // bytes
	Samples    []string // the contents of the files named by Sample; empty if unreadable
}

func (*Exited) kind() uint8 { return kindExited }
func (m *Exited) fields() []any {
	return []any{&m.Process, &m.Pid, &m.WaitStatus, &m.UnixNano, &m.CPUTime, &m.MaxRSS, &m.Samples}
}

// Call is a ttrpc request from containerd. It is sent to one server after
// another until a Commit answers it.
type Call struct {
	ID        uint64
	Service   string
	Method    string
	Payload   []byte
	Timeout   time.Duration // what is left of it; zero for none
	Crashes   uint32        // how many servers ended with the call in hand
	Abandoned bool          // the caller's connection has closed
}

func (*Call) kind() uint8 { return kindCall }
func (m *Call) fields() []any {
	return []any{&m.ID, &m.Service, &m.Method, &m.Payload, &m.Timeout, &m.Crashes, &m.Abandoned}
}

// Synced ends the keeper's account of its state.
type Synced struct{}

func (*Synced) kind() uint8   { return kindSynced }
func (*Synced) fields() []any { return nil }

// Abandon reports that a call's connection has closed.
type Abandon struct {
	Call uint64
}

func (*Abandon) kind() uint8     { return kindAbandon }
func (m *Abandon) fields() []any { return []any{&m.Call} }

// Fault classifies why an order failed.
type Fault uint32

// The faults of a Result.
const (
	FaultNone        Fault = iota
	FaultOther             // see the message
	FaultUnsupported       // the keeper does not know the order
	FaultGone              // the process has exited or was released
	FaultInterrupted       // Interrupt or the timeout cut the order short
	FaultExhausted         // too few descriptors are left
)

// Result answers an order. A command that ran and failed is no fault: see WaitStatus.
type Result struct {
	Fault      Fault
	Message    string
	WaitStatus uint32 // of a command
	Output     []byte // a command's stdout and stderr
	Log        []byte // a command's log file
	Pid        uint32 // of a launched process
	UnixNano   int64  // when a command was started
	Spooled    int64  // bytes, for Measure
}

func (*Result) kind() uint8 { return kindResult }
func (m *Result) fields() []any {
	return []any{(*uint32)(&m.Fault), &m.Message, &m.WaitStatus, &m.Output, &m.Log, &m.Pid, &m.UnixNano, &m.Spooled}
}

// Ping asks the server for a sign of life.
type Ping struct{}

func (*Ping) kind() uint8   { return kindPing }
func (*Ping) fields() []any { return nil }

// Terminating reports that the keeper got SIGTERM, as at shutdown.
type Terminating struct{}

func (*Terminating) kind() uint8   { return kindTerminating }
func (*Terminating) fields() []any { return nil }

// Control opens a connection from sandboxctl in place of Hello, and carries the
// answer too. See package control.
type Control struct {
	Command string
	JSON    []byte
	Error   string
}

func (*Control) kind() uint8     { return kindControl }
func (m *Control) fields() []any { return []any{&m.Command, &m.JSON, &m.Error} }
