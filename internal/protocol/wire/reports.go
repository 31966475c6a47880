package wire

import (
	"slices"
	"strings"
	"time"
)

// Version is the protocol version that this build's keeper speaks.
const Version = 5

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

// ShutdownLasts is how long keeper and server take a SIGTERM for a shutdown. systemd sends SIGKILL after 90 s.
const ShutdownLasts = 2 * time.Minute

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

// Getenv reads the keeper's environment, which is that of the containerd that started it.
func (m *Hello) Getenv(name string) string {
	for _, entry := range slices.Backward(m.Env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

func (*Hello) kind() uint8 { return kindHello }
func (m *Hello) fields() fieldList {
	return fieldList{1: &m.Protocol, 2: &m.Version, 3: &m.Namespace, 4: &m.Group, 5: &m.Socket, 6: &m.Env, 7: &m.Debug}
}

// Record is a piece of the server's state. The keeper does not look inside.
type Record struct {
	Key   string
	Value []byte
}

func (*Record) kind() uint8         { return kindRecord }
func (m *Record) fields() fieldList { return fieldList{1: &m.Key, 2: &m.Value} }

// Exited reports the end of a launched process.
type Exited struct {
	Process    string
	Pid        uint32
	WaitStatus uint32
	UnixNano   int64
	CPUTime    time.Duration
	MaxRSS     uint64   // bytes
	Samples    []string // the contents of the files named by Sample; empty if unreadable
	Uptime     int64    // the same moment as UnixNano, as an uptime.Instant. Since version 5
	// MayBeShutdown says that the keeper knows of a shutdown, or has a SIGTERM that may turn out to be one. Since version 5.
	MayBeShutdown bool
}

func (*Exited) kind() uint8 { return kindExited }
func (m *Exited) fields() fieldList {
	return fieldList{
		1: &m.Process, 2: &m.Pid, 3: &m.WaitStatus, 4: &m.UnixNano, 5: &m.CPUTime, 6: &m.MaxRSS, 7: &m.Samples, 8: &m.Uptime, 9: &m.MayBeShutdown,
	}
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
func (m *Call) fields() fieldList {
	return fieldList{1: &m.ID, 2: &m.Service, 3: &m.Method, 4: &m.Payload, 5: &m.Timeout, 6: &m.Crashes, 7: &m.Abandoned}
}

// Synced ends the keeper's account of its state.
type Synced struct{}

func (*Synced) kind() uint8       { return kindSynced }
func (*Synced) fields() fieldList { return fieldList{} }

// Abandon reports that a call's connection has closed.
type Abandon struct {
	Call uint64
}

func (*Abandon) kind() uint8         { return kindAbandon }
func (m *Abandon) fields() fieldList { return fieldList{1: &m.Call} }

// Fault classifies why an order failed.
type Fault uint32

// The faults of a Result.
const (
	FaultNone        Fault = 0
	FaultOther       Fault = 1 // see the message
	FaultUnsupported Fault = 2 // the keeper does not know the order
	FaultGone        Fault = 3 // the process has exited or was released
	FaultInterrupted Fault = 4 // Interrupt or the timeout cut the order short
	FaultExhausted   Fault = 5 // too few descriptors are left
	FaultMissing     Fault = 6 // a path that a launch needs is gone: see Launch.SpecFile
)

// Result answers an order. A command that ran and failed is no fault: see WaitStatus.
type Result struct {
	Fault      Fault
	Message    string
	WaitStatus uint32 // of a command
	Output     []byte // a command's stdout and stderr
	Log        []byte // the end of a command's log file; in version 1, only if it failed
	Pid        uint32 // of a launched process
	UnixNano   int64  // when a command was started
	Spooled    int64  // bytes, for Measure
	Unread     int64  // bytes, for CountUnread
}

func (*Result) kind() uint8 { return kindResult }
func (m *Result) fields() fieldList {
	return fieldList{1: (*uint32)(&m.Fault), 2: &m.Message, 3: &m.WaitStatus, 4: &m.Output, 5: &m.Log, 6: &m.Pid, 7: &m.UnixNano, 8: &m.Spooled, 9: &m.Unread}
}

// Ping asks the server for a sign of life.
type Ping struct{}

func (*Ping) kind() uint8       { return kindPing }
func (*Ping) fields() fieldList { return fieldList{} }

// Terminating reports that the machine is shutting down, which holds for ShutdownLasts.
// A keeper of version 1 takes every SIGTERM for a shutdown.
type Terminating struct{}

func (*Terminating) kind() uint8       { return kindTerminating }
func (*Terminating) fields() fieldList { return fieldList{} }

// Control opens a connection from sandboxctl in place of Hello, and carries the
// answer too. See package control.
type Control struct {
	Command string
	JSON    []byte
	Error   string
}

func (*Control) kind() uint8         { return kindControl }
func (m *Control) fields() fieldList { return fieldList{1: &m.Command, 2: &m.JSON, 3: &m.Error} }
