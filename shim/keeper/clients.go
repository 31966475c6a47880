package keeper

import (
	"bufio"
	"bytes"
	"errors"
	"os"
	"runtime/debug"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/frames"
)

const (
	// clientWait is how long the keeper stays for an announced connection, or
	// for an idle one after Shutdown.
	clientWait = 10 * time.Second
	// trimEvery is the number of calls after which their garbage is given back. The
	// Go runtime would let a megabyte of it gather in every pod that is polled for Stats.
	trimEvery = 32
)

// client is a connection from containerd.
type client struct {
	sender   *wire.Sender
	requests int
	probeDue bool // there has been Connect and nothing else
	parted   bool // it has called Shutdown or closed
}

func (c *client) respond(stream uint32, response []byte) {
	c.sender.Write(func(b []byte) []byte { return frames.AppendResponse(b, stream, response) })
}

// call is a request that waits for a server's answer.
type call struct {
	wire.Call
	client   *client
	stream   uint32
	deadline time.Time
	sent     bool
	steps    map[string]*step
}

// question and answer are a request and the response that the server left for it.
type question struct{ method, payload string }

type answer struct {
	response []byte
	while    string
}

func (k *keeper) acceptClients(listener *os.File) {
	for {
		conn, _, err := unixsock.Accept(listener)
		if err != nil {
			logf("accept: %v", err)
			return
		}
		c := &client{sender: wire.NewSender(conn)}
		k.mu.Lock()
		k.clients++
		if !k.dismissedAt.IsZero() {
			k.dismiss()
		}
		k.mu.Unlock()
		go k.serveClient(c, conn)
	}
}

func (k *keeper) serveClient(c *client, conn *os.File) {
	defer k.dropClient(c)
	defer conn.Close()
	r := bufio.NewReaderSize(conn, wire.BufferSize)
	for {
		req, err := frames.ReadRequest(r)
		if errors.Is(err, wire.ErrMalformed) || errors.Is(err, wire.ErrOversized) {
			logf("closing a connection: %v", err)
		}
		if err != nil || !k.handleRequest(c, &req) {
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

	method := string(req.Method)
	if c.probeDue && method == "Pids" {
		method = wire.MethodProbe
	}
	c.probeDue = method == "Connect" && (c.requests == 0 || c.probeDue)
	if c.requests++; c.requests == 1 && k.expected > 0 {
		k.expected--
	}

	if method == "Shutdown" {
		c.respond(req.Stream, nil)
		k.shutdown(c)
	} else if method == wire.MethodProbe && !k.hasTasks() {
		// containerd keeps the task after any other error, so this cannot wait for a server.
		c.respond(req.Stream, frames.Failure(frames.NotFound, "container not created: not found"))
	} else if a, ok := k.answers[question{method, string(req.Payload)}]; ok && !k.hasExited(a.while) {
		c.respond(req.Stream, a.response)
		if method == wire.MethodProbe {
			k.checkServer() // containerd is back, and events may be due
		}
	} else {
		k.forward(c, method, req)
	}
	return true
}

func (k *keeper) forward(c *client, method string, req *frames.Request) {
	if k.lastCall++; k.lastCall%trimEvery == 0 {
		go debug.FreeOSMemory()
	}
	pending := &call{
		Call:   wire.Call{ID: k.lastCall, Service: string(req.Service), Method: method, Payload: bytes.Clone(req.Payload)},
		client: c,
		stream: req.Stream,
	}
	if req.Timeout != 0 {
		pending.deadline = time.Now().Add(req.Timeout)
	}
	k.calls[pending.ID] = pending
	k.sendCall(pending)
}

func (k *keeper) sendCall(c *call) {
	if k.link == nil {
		return
	}
	if !c.deadline.IsZero() {
		c.Timeout = max(time.Until(c.deadline), 1)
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
	if !c.Abandoned {
		c.client.respond(c.stream, response)
	}
}

// dropClient forgets a closed connection. A call that a server may have begun
// stays, for a server to complete or undo.
func (k *keeper) dropClient(c *client) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.part(c)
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
	k.leaveIfDone()
}

// expectClient keeps the keeper from leaving between a start command and the
// connection that containerd then makes.
func (k *keeper) expectClient() {
	k.expected++
	if k.expiry != nil {
		k.expiry.Reset(clientWait)
		return
	}
	k.expiry = time.AfterFunc(clientWait, func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.expected = 0
		k.leaveIfDone()
	})
}
