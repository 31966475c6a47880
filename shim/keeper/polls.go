package keeper

import (
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/frames"
)

// ttrpc does not tell a shim that a caller has given up, so a controller that waits at every reconcile
// leaves one long poll after another. Equal polls on a connection therefore share one call to the server.
// That call has no deadline, and a caller whose time is up gives up by itself.

// A caller is a stream that waits for a call's response.
type caller struct {
	stream   uint32
	deadline time.Time // zero for none
}

func callerOf(req *frames.Request) caller {
	if req.Timeout == 0 {
		return caller{stream: req.Stream}
	}
	return caller{req.Stream, time.Now().Add(req.Timeout)}
}

func (c caller) hasGivenUp() bool { return !c.deadline.IsZero() && time.Now().After(c.deadline) }

// poll adds a request to the connection's equal poll, or forwards it if there is none. The caller holds mu.
func (k *keeper) poll(c *client, method string, req *frames.Request) {
	if open := c.polls[question{method, string(req.Payload)}]; open != nil {
		if len(open.others) == cap(open.others) {
			// Growing by what is left keeps the next such pass as far away as this one was long.
			open.others = slices.DeleteFunc(open.others, caller.hasGivenUp)
			open.others = slices.Grow(open.others, len(open.others))
		}
		open.others = append(open.others, callerOf(req))
		return
	}
	if c.polls == nil {
		c.polls = map[question]*call{}
	}
	c.polls[question{method, string(req.Payload)}] = k.forward(c, method, true, req)
}
