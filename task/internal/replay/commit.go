package replay

import (
	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// Commit is a message that the keeper applies whole.
//
// A job need not wait for that: the keeper applies all that is in
// its socket, in order, before it talks to another server.
type Commit struct {
	wire.Commit
	sequels, onceApplied []func()
}

// Then has f called once the commit is sent.
func (c *Commit) Then(f func()) { c.sequels = append(c.sequels, f) }

// OnceApplied has f called when the keeper has applied the commit. That happens in the order of the commits.
func (c *Commit) OnceApplied(f func()) { c.onceApplied = append(c.onceApplied, f) }

// An Item is one thing that a commit does. A nil one does nothing.
type Item func(*Commit)

// Put stores a record in the keeper. An empty value removes it.
func Put(key string, value []byte) Item {
	return func(c *Commit) { c.Records = append(c.Records, wire.Record{Key: key, Value: value}) }
}

// Then is Commit.Then as an item.
func Then(f func()) Item { return func(c *Commit) { c.Then(f) } }

// change is a commit that has yet to be put together. Its name and task are for failpoints.
type change struct {
	name, taskID string
	items        []Item
}

// Commit sends a change of a task to the keeper.
func (s *Session) Commit(name, taskID string, items ...Item) {
	s.commit(change{name, taskID, items}, wire.Commit{})
}

// CommitWithReply makes a change a part of the request's reply, so that a crash loses both or neither.
// The handler must return without another wait.
func (r *Request) CommitWithReply(name string, items ...Item) {
	r.last, r.session.replying = &change{name, r.Address.ID, items}, r
}

// Erase removes a record from the keeper.
func (s *Session) Erase(key string) { s.Send(&wire.Commit{Records: []wire.Record{{Key: key}}}) }

func (s *Session) commit(ch change, answer wire.Commit) {
	c := Commit{Commit: answer}
	for _, add := range ch.items {
		if add != nil {
			add(&c)
		}
	}
	failpoint.ReachFor(ch.taskID, "commit."+ch.name+".before")
	if len(c.onceApplied) == 0 {
		s.Send(&c.Commit)
	} else {
		s.order(&c.Commit, func(*wire.Result) { callAll(c.onceApplied) })
	}
	failpoint.ReachFor(ch.taskID, "commit."+ch.name+".after")
	callAll(c.sequels)
}

func callAll(functions []func()) {
	for _, f := range functions {
		f()
	}
}
