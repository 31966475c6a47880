// Package link is the server's end of its connection to a keeper.
package link

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/sandboxshim/sandboxshim/internal/wire"
)

// ErrLost reports that the connection to the keeper has closed.
var ErrLost = errors.New("lost the connection to the keeper")

// Keeper gives orders to one keeper.
type Keeper struct {
	*wire.Sender

	mu       sync.Mutex
	sequence uint32
	pending  map[uint32]chan *wire.Result // nil once closed
}

// New returns a Keeper that writes to conn. Whoever reads conn calls Deliver and Close.
func New(conn *os.File) *Keeper {
	return &Keeper{Sender: wire.NewSender(conn), pending: map[uint32]chan *wire.Result{}}
}

// Order is an order whose result is awaited.
type Order <-chan *wire.Result

// Order sends an order that has a result.
func (k *Keeper) Order(m wire.Message) Order {
	result := make(chan *wire.Result, 1)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.pending == nil {
		close(result)
		return result
	}
	k.sequence = max(k.sequence+1, 1)
	k.pending[k.sequence] = result
	k.Write(wire.Frame{Sequence: k.sequence, Message: m}.Append)
	return result
}

// Await returns the result. After ctx has ended it can be called again.
func (o Order) Await(ctx context.Context) (*wire.Result, error) {
	select {
	case result, ok := <-o:
		if !ok {
			return nil, ErrLost
		}
		return result, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Deliver hands a result to whoever awaits it.
func (k *Keeper) Deliver(sequence uint32, result *wire.Result) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if order, ok := k.pending[sequence]; ok {
		order <- result
		delete(k.pending, sequence)
	}
}

// Close fails every order, present and future, with ErrLost.
func (k *Keeper) Close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, order := range k.pending {
		close(order)
	}
	k.pending = nil
}
