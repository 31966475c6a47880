package keeper

import (
	"cmp"
	"errors"
	"os"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/frames"
)

// client is a connection from containerd.
type client struct {
	sender     *wire.Sender
	requests   int
	onlyMethod string // the method of all its requests so far, if they have the same
	done       bool   // it no longer holds the keeper
	refused    bool   // a call has failed for lack of a server
	polls      map[question]*call
}

func (c *client) respond(stream uint32, response []byte) {
	c.sender.Write(func(b []byte) []byte { return frames.AppendResponse(b, stream, response) })
}

// call is a request that waits for a server's answer.
type call struct {
	wire.Call
	client   *client
	caller   caller
	longPoll bool
	others   []caller // who share a long poll
	sent     bool     // to any server
	steps    map[string]*step
}

// question and answer are a request and the response that the server left for it.
type question struct{ method, payload string }

type answer struct {
	response []byte
	while    string // if set, the answer holds until this process exits
}

// acceptClients runs until the listener is replaced.
func (k *keeper) acceptClients(listener *os.File) {
	for {
		conn, _, err := unixsock.Accept(listener)
		if err != nil {
			return
		}
		c := &client{sender: wire.NewSender(conn)}
		k.mu.Lock()
		k.activeClients++
		if !k.activeUntil.IsZero() {
			k.limitActiveClients()
		}
		k.mu.Unlock()
		go k.serveClient(c, conn)
	}
}

func (k *keeper) serveClient(c *client, conn *os.File) {
	defer k.dropClient(c)
	defer conn.Close()
	r := wire.NewReader(conn)
	for {
		// A client that does not read its responses meets back-pressure.
		c.sender.AwaitFlushed()
		req, err := frames.ReadRequest(r)
		if refusal, ok := errors.AsType[*frames.Refusal](err); ok {
			c.respond(refusal.Stream, frames.Failure(refusal.Code, refusal.Message))
		} else if err != nil || !k.handleRequest(c, &req) {
			return
		}
	}
}

// handleRequest reports false if the keeper takes no more requests.
func (k *keeper) handleRequest(c *client, req *frames.Request) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.leaving {
		return false
	}
	if string(req.Service) == wire.KeeperService && string(req.Method) == wire.MethodJoin {
		k.expectClient()
		c.respond(req.Stream, nil)
		return true
	}

	method := k.names.intern(req.Method)
	rule := k.ruleFor(method, c.onlyMethod)
	if c.requests++; c.requests == 1 {
		c.onlyMethod = method
		k.expectedClients = max(k.expectedClients-1, 0)
	} else if method != c.onlyMethod {
		c.onlyMethod = ""
	}
	method = cmp.Or(rule.Alias, method)

	if rule.EndsConnection {
		c.respond(req.Stream, nil)
		k.endConnection(c)
	} else if rule.NeedsTask && !k.hasTasks() {
		c.respond(req.Stream, frames.Failure(frames.NotFound, "container not created: not found"))
	} else if a, ok := k.answers[question{method, string(req.Payload)}]; ok && !k.hasExited(a.while) {
		c.respond(req.Stream, a.response)
		if rule.ChecksServer {
			k.checkServer()
		}
	} else if rule.LongPoll {
		k.poll(c, method, req)
	} else {
		k.forward(c, method, false, req)
	}
	return true
}

// ruleFor returns the rule for a call on a connection that has so far called only
// onlyMethod. The zero rule is that of an ordinary call.
func (k *keeper) ruleFor(method, onlyMethod string) wire.MethodRule {
	for _, rule := range k.rules {
		if rule.Method == method && (rule.OnlyAfter == "" || rule.OnlyAfter == onlyMethod) {
			return rule
		}
	}
	return wire.MethodRule{}
}

func (k *keeper) forward(c *client, method string, longPoll bool, req *frames.Request) *call {
	k.lastCall++
	pending := k.newCall()
	*pending = call{
		Call:     wire.Call{ID: k.lastCall, Service: k.names.intern(req.Service), Method: method, Payload: append(pending.Payload, req.Payload...)},
		longPoll: longPoll,
		client:   c,
		caller:   callerOf(req),
	}
	k.calls[pending.ID] = pending
	k.sendCall(pending)
	return pending
}

func (k *keeper) sendCall(c *call) {
	if k.link == nil {
		return
	}
	if !c.caller.deadline.IsZero() && !c.longPoll {
		c.Timeout = max(time.Until(c.caller.deadline), 1)
	}
	c.sent = true
	k.report(&c.Call)
}

func (k *keeper) finishCall(id uint64, response []byte) {
	c := k.calls[id]
	if c == nil {
		return
	}
	delete(k.calls, id)
	if c.longPoll {
		delete(c.client.polls, question{c.Method, string(c.Payload)})
	}
	if !c.Abandoned {
		c.client.respond(c.caller.stream, response)
		for _, other := range c.others {
			c.client.respond(other.stream, response)
		}
	}
	k.recycle(c, response)
}

// dropClient forgets a closed connection. A call that a server may have begun
// stays, for a server to complete or undo.
func (k *keeper) dropClient(c *client) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.clientIsDone(c)
	for id, pending := range k.calls {
		switch {
		case pending.client != c:
		case pending.sent:
			pending.Abandoned = true
			k.report(&wire.Abandon{Call: id})
		default:
			delete(k.calls, id)
		}
	}
	k.leaveIfUnused()
}
