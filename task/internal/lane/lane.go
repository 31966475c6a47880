// Package lane lets calls that change one process take turns in the order of
// their arrival. Calls that are sent again after a crash arrive in the same
// order, so the one that was under way goes first again.
package lane

import (
	"slices"
	"sync"
)

// Set is a queue for each key. The zero value is ready.
type Set[K comparable] struct {
	mu     sync.Mutex
	queues map[K][]chan struct{}
}

// Join takes a place in a queue. turn is closed when all who came before have
// left. Call leave once, with or without having had the turn.
func (s *Set[K]) Join(key K) (turn <-chan struct{}, leave func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queues == nil {
		s.queues = map[K][]chan struct{}{}
	}
	place := make(chan struct{})
	if s.queues[key] = append(s.queues[key], place); len(s.queues[key]) == 1 {
		close(place)
	}
	return place, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		i := slices.Index(s.queues[key], place)
		queue := slices.Delete(s.queues[key], i, i+1)
		if len(queue) == 0 {
			delete(s.queues, key)
			return
		}
		if s.queues[key] = queue; i == 0 {
			close(queue[0])
		}
	}
}
