package steady

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// handlesKept is how many processes are sure to be remembered. There has to be a
// bound, because the interceptor does not see other clients delete theirs.
const handlesKept = 10000

// A name is all that a request says about a process. Later processes can have it too.
type name struct {
	conn *grpc.ClientConn
	// namespace is empty for the client's default, which a later interceptor adds.
	namespace           string
	containerID, execID string
}

func nameOf(ctx context.Context, conn *grpc.ClientConn, containerID, execID string) name {
	n := name{conn: conn, containerID: containerID, execID: execID}
	headers, _ := metadata.FromOutgoingContext(ctx)
	if values := headers.Get("containerd-namespace"); len(values) > 0 {
		n.namespace = values[0]
	}
	return n
}

// A handle mirrors a Task or Process value that the program holds.
type handle struct {
	// pid is 0 until an exec or a restored task has started.
	pid atomic.Uint32
}

// accepts reports whether pid is the handle's. The first that it is given becomes so.
func (h *handle) accepts(pid uint32) bool {
	return h.pid.CompareAndSwap(0, pid) || h.pid.Load() == pid
}

// handles remembers which process the program last saw under each name. A Wait
// that begins while containerd is down has nothing else to tell which it means.
type handles struct {
	mu sync.Mutex
	// When recent is full it replaces older, so the least recently used are dropped.
	recent, older map[name]*handle
}

// observe learns from a call that has succeeded.
func (hs *handles) observe(ctx context.Context, conn *grpc.ClientConn, request, reply any) {
	switch r := request.(type) {
	case *tasks.CreateTaskRequest:
		created, _ := reply.(*tasks.CreateTaskResponse)
		hs.replace(nameOf(ctx, conn, r.ContainerID, ""), created.GetPid())
	case *tasks.ExecProcessRequest:
		hs.replace(nameOf(ctx, conn, r.ContainerID, r.ExecID), 0)
	case *tasks.StartRequest:
		started, _ := reply.(*tasks.StartResponse)
		hs.saw(nameOf(ctx, conn, r.ContainerID, r.ExecID), started.GetPid())
	case *tasks.GetRequest:
		got, _ := reply.(*tasks.GetResponse)
		hs.saw(nameOf(ctx, conn, r.ContainerID, r.ExecID), got.GetProcess().GetPid())
	case *tasks.DeleteTaskRequest:
		hs.forget(nameOf(ctx, conn, r.ContainerID, ""))
	case *tasks.DeleteProcessRequest:
		hs.forget(nameOf(ctx, conn, r.ContainerID, r.ExecID))
	}
}

func (hs *handles) saw(n name, pid uint32) {
	if pid != 0 && !hs.find(n).accepts(pid) {
		hs.replace(n, pid)
	}
}

// find returns the latest handle of that name, or else a new one without a pid.
func (hs *handles) find(n name) *handle {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h := hs.recent[n]
	if h == nil {
		if h = hs.older[n]; h == nil {
			h = &handle{}
		}
		hs.putLocked(n, h)
	}
	return h
}

// replace gives the name a new handle. Waits that have begun keep the old one.
func (hs *handles) replace(n name, pid uint32) {
	h := &handle{}
	h.pid.Store(pid)
	hs.mu.Lock()
	defer hs.mu.Unlock()
	hs.putLocked(n, h)
}

func (hs *handles) putLocked(n name, h *handle) {
	if hs.recent == nil || len(hs.recent) >= handlesKept {
		hs.recent, hs.older = map[name]*handle{}, hs.recent
	}
	hs.recent[n] = h
}

func (hs *handles) forget(n name) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	delete(hs.recent, n)
	delete(hs.older, n)
}
