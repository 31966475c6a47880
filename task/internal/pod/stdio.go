package pod

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// closeIO is remembered, since a client with no input may call it before Start.
func (p *Pod) closeIO(r *replay.Request, m *api.CloseIORequest) (proto.Message, error) {
	pr, err := p.find(r.Address)
	if err != nil || !m.GetStdin() {
		return empty, err
	}
	pr.StdinClosed = true
	p.session.Send(&wire.CloseStdin{Process: pr.Name})
	r.CommitWithReply("stdin-closed", pr.save)
	return empty, nil
}

func (p *Pod) resize(r *replay.Request, m *api.ResizePtyRequest) (proto.Message, error) {
	if max(m.GetWidth(), m.GetHeight()) > math.MaxUint16 {
		return nil, fmt.Errorf("a terminal cannot be %d by %d: %w", m.GetWidth(), m.GetHeight(), errdefs.ErrInvalidArgument)
	}
	pr, err := p.find(r.Address)
	if err != nil {
		return nil, err
	}
	// An exec gets its terminal as it starts.
	if !pr.awaitLaunch(r.Job) {
		return nil, r.Err()
	}
	o := p.session.Order(&wire.Resize{Process: pr.Name, Width: m.GetWidth(), Height: m.GetHeight()})
	if !o.Await(r.Job, replay.Forever) {
		return nil, r.Err()
	} else if o.Value.Fault != wire.FaultNone {
		return nil, errors.New("resize the terminal: " + o.Value.Message)
	}
	return empty, nil
}

func stdioOf(m interface {
	GetStdin() string
	GetStdout() string
	GetStderr() string
	GetTerminal() bool
}) state.Stdio {
	return state.Stdio{Stdin: m.GetStdin(), Stdout: m.GetStdout(), Stderr: m.GetStderr(), Terminal: m.GetTerminal()}
}

// parseOutput parses stdout, whose scheme decides where both outputs go.
func parseOutput(stdout string) (*url.URL, error) {
	if !strings.Contains(stdout, ":") || filepath.IsAbs(stdout) {
		return &url.URL{Scheme: "fifo", Path: stdout}, nil
	}
	u, err := url.Parse(stdout)
	if err != nil {
		return nil, fmt.Errorf("stdout: %w: %w", err, errdefs.ErrInvalidArgument)
	}
	if !slices.Contains([]string{"fifo", "file", "binary", "binary-v2"}, u.Scheme) {
		return nil, fmt.Errorf("unknown STDIO scheme %q: %w", u.Scheme, errdefs.ErrInvalidArgument)
	}
	if u.Path == "" {
		return nil, fmt.Errorf("stdout %q has no absolute path: %w", stdout, errdefs.ErrInvalidArgument)
	}
	return u, nil
}

// planStdio translates a client's stdio for the keeper. It also returns the
// operation that makes the files which the keeper will open, if any are needed.
func planStdio(t *state.Task, pr *state.Process) (plan wire.Stdio, preparation disk.Op[disk.Done]) {
	fifoPath := func(name string) string {
		if name = strings.TrimPrefix(name, "fifo://"); name == "" || filepath.IsAbs(name) {
			return name
		}
		return t.Bundle.Join(name)
	}
	plan = wire.Stdio{Stdin: fifoPath(pr.Stdio.Stdin), UID: t.IoUID, GID: t.IoGID, SpoolLimit: t.SpoolLimit}
	if t.SpoolTotal > 0 { // a task from an earlier version has none
		plan.SpoolLockFile, plan.SpoolTotal, plan.SpoolMinFree = t.LockFile, t.SpoolTotal, t.SpoolMinFree
	}
	if pr.ExecID != "" && callers.Of(t).DrainsFirst {
		plan.SpoolLimit = 0 // Its client will not attach again.
	}
	if pr.Stdio.Terminal {
		plan.ConsoleSocket = t.ConsoleSocket(pr.Name)
	}
	switch u, _ := parseOutput(pr.Stdio.Stdout); u.Scheme { // Create and Exec have checked it
	case "fifo":
		plan.Stdout, plan.Stderr = fifoPath(pr.Stdio.Stdout), fifoPath(pr.Stdio.Stderr)
	case "file":
		plan.Stdout, plan.Stderr = u.Path, u.Path
		preparation = disk.CreateLog{Path: u.Path}
	default:
		plan.Stdout, plan.Stderr = t.Bundle.Private(pr.Name+".stdout"), t.Bundle.Private(pr.Name+".stderr")
		preparation = disk.MakeFIFOs{Paths: []string{plan.Stdout, plan.Stderr}}
		// An exec's logger gets the exec's ID, as under the runc shim.
		env := []string{"CONTAINER_ID=" + cmp.Or(pr.ExecID, t.ID), "CONTAINER_NAMESPACE=" + t.Namespace}
		plan.Logger = wire.Logger{Path: u.Path, Env: env, MustSignal: u.Scheme == "binary-v2"}
		query := u.Query()
		for _, key := range slices.Sorted(maps.Keys(query)) {
			plan.Logger.Args = append(plan.Logger.Args, key, query.Get(key))
		}
	}
	return plan, preparation
}
