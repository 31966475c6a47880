package wire

// MethodProbe stands for the Pids call with which a starting containerd decides
// whether to keep a task: one that follows only Connect on its connection.
const MethodProbe = "Probe"

// MethodRule tells a keeper how to treat the calls of one method. The first rule
// that matches a call applies. A call that matches none gets a stored Answer if
// there is one, and otherwise goes to the server. Since version 2.
type MethodRule struct {
	Method string
	// OnlyAfter, if set, limits the rule to a connection that has called this
	// other method, and nothing else so far.
	OnlyAfter string

	// Alias, if set, is the method's name in Call and Answer.
	Alias string
	// LongPoll says that the server may rightly leave a call unanswered for ever,
	// so the call keeps neither the heartbeat running nor the keeper from leaving
	// at shutdown. From version 5, equal ones on a connection are one Call, with no timeout.
	LongPoll bool
	// EndsConnection makes the keeper answer with an empty success itself, and
	// no longer stay for the caller's connection.
	EndsConnection bool
	// NeedsTask makes a keeper that has no task answer NotFound itself.
	NeedsTask bool
	// ChecksServer makes the keeper ping the server even if a stored Answer
	// serves the call.
	ChecksServer bool
}

func (m *MethodRule) fields() fieldList {
	return fieldList{1: &m.Method, 2: &m.OnlyAfter, 3: &m.Alias, 4: &m.LongPoll, 5: &m.EndsConnection, 6: &m.NeedsTask, 7: &m.ChecksServer}
}

// TaskRules returns this build's rules for containerd's Task API. The server
// sends them in Welcome, and a keeper uses them until it has been sent any.
func TaskRules() []MethodRule {
	return []MethodRule{
		// containerd keeps a task whose probe fails with anything but NotFound, so
		// that answer cannot wait for a server. A probe also means that containerd
		// is back, and a hung server would hold up the events that are now due.
		{Method: "Pids", OnlyAfter: "Connect", Alias: MethodProbe, NeedsTask: true, ChecksServer: true},
		{Method: "Wait", LongPoll: true},
		{Method: "Shutdown", EndsConnection: true},
	}
}
