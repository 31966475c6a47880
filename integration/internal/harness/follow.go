package harness

// A Follower collects the events of one container. Unlike Events.Of, it looks at
// each event once, so a long test can poll it. It is for one goroutine at a time.
type Follower struct {
	events      *Events
	containerID string
	next        int
	list        []Event
}

// Follow collects a container's events from now on.
func (e *Events) Follow(containerID string) *Follower {
	e.mu.Lock()
	defer e.mu.Unlock()
	return &Follower{events: e, containerID: containerID, next: len(e.list)}
}

// All returns the events so far, in order of arrival.
func (f *Follower) All() []Event {
	f.events.mu.Lock()
	defer f.events.mu.Unlock()
	for ; f.next < len(f.events.list); f.next++ {
		if event := f.events.list[f.next]; event.ContainerID == f.containerID {
			f.list = append(f.list, event)
		}
	}
	return f.list
}
