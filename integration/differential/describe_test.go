package differential

// These functions put what a side reports into words that leave out what must
// differ between the sides: pids, times and paths.

import (
	"fmt"
	"os"
	"slices"
	"strings"

	statsv1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	statsv2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/types"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/typeurl/v2"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A reply is the outcome of a call.
type reply struct {
	value string
	err   error
}

// phrases are the parts of an error's text that must be the same: those that callers
// look for, and those that give the runtime's reason.
var phrases = []string{
	"cannot exec in a stopped state", "cannot exec in a paused", "cannot pause a stopped container", "process already finished",
	"OCI runtime create failed", "OCI runtime start failed", "OCI runtime exec failed",
	"no such file or directory", "error running", injected,
}

func (r reply) String() string {
	if r.err == nil {
		return strings.TrimSpace("OK " + r.value)
	}
	text := status.Code(r.err).String()
	for _, phrase := range phrases {
		if strings.Contains(r.err.Error(), phrase) {
			text += fmt.Sprintf(" %q", phrase)
		}
	}
	return text
}

func (s *side) describePid(pid uint32) string {
	if pid == 0 {
		return "pid=none"
	}
	for name, i := range s.instances {
		if i.pid == pid {
			return "pid=" + name
		}
	}
	return "pid=other"
}

type exitReport interface {
	GetExitStatus() uint32
	GetExitedAt() *timestamppb.Timestamp
}

func (s *side) describeExit(name string, r exitReport) string {
	when := "never"
	if i, at := s.instances[name], r.GetExitedAt().AsTime(); i != nil && at.Unix() > 0 {
		if i.exitedAt.IsZero() {
			i.exitedAt = at
		}
		if when = "exit"; !at.Equal(i.exitedAt) {
			when = "another-time"
		}
	}
	return fmt.Sprintf("code=%d at=%s", r.GetExitStatus(), when)
}

type streamReport interface {
	GetStdin() string
	GetStdout() string
	GetStderr() string
	GetTerminal() bool
}

func (s *side) describeStreams(name string, r streamReport) string {
	text := fmt.Sprintf("stdio=%s,%s,%s terminal=%t", r.GetStdin(), r.GetStdout(), r.GetStderr(), r.GetTerminal())
	if i := s.instances[name]; i != nil {
		text = strings.ReplaceAll(text, i.dir+"/", "")
	}
	return text
}

func (s *side) describeState(name string, p *task.Process) string {
	return fmt.Sprint(p.GetStatus(), " ", s.describePid(p.GetPid()), " ", s.describeExit(name, p), " ", s.describeStreams(name, p))
}

func (s *side) describePids(list []*task.ProcessInfo) string {
	var entries []string
	for _, p := range list {
		entry := s.describePid(p.GetPid())
		var details runcoptions.ProcessDetails
		if p.GetInfo().GetValue() != nil && typeurl.UnmarshalTo(p.GetInfo(), &details) == nil {
			entry += "/exec=" + details.GetExecID()
		}
		entries = append(entries, entry)
	}
	slices.Sort(entries)
	return strings.Join(entries, " ")
}

// describeMetrics gives the limit that Update sets, and whether the main figures are there.
func describeMetrics(list []*types.Metric) string {
	if len(list) == 0 {
		return "no metrics"
	}
	const format = "pids-limit=%d cpu=%t memory=%t"
	decoded, err := typeurl.UnmarshalAny(list[0].GetData())
	switch m := decoded.(type) {
	case *statsv1.Metrics:
		return fmt.Sprintf(format, m.GetPids().GetLimit(), m.GetCPU().GetUsage().GetTotal() > 0, m.GetMemory().GetUsage().GetLimit() > 0)
	case *statsv2.Metrics:
		return fmt.Sprintf(format, m.GetPids().GetLimit(), m.GetCPU().GetUsageUsec() > 0, m.GetMemory().GetUsageLimit() > 0)
	}
	return fmt.Sprintf("%T %v", decoded, err)
}

// terminalSize asks the kernel, through the process's own stdin.
func (s *side) terminalSize(pid uint32) (string, error) {
	tty, err := os.OpenFile(s.ProcPath(int(pid), "fd/0"), os.O_RDONLY|unix.O_NOCTTY, 0)
	if err != nil {
		return "", err
	}
	defer tty.Close()
	size, err := unix.IoctlGetWinsize(int(tty.Fd()), unix.TIOCGWINSZ)
	return fmt.Sprintf("size=%dx%d", size.Col, size.Row), err
}

func (s *side) describeEvent(e harness.Event) string {
	name := e.ExecID
	if name == "" {
		name = initName
	}
	words := []string{strings.TrimPrefix(e.Topic, "/tasks/"), name}
	if p, ok := e.Payload.(interface{ GetPid() uint32 }); ok {
		words = append(words, s.describePid(p.GetPid()))
	}
	if p, ok := e.Payload.(exitReport); ok {
		words = append(words, s.describeExit(name, p))
	}
	if p, ok := e.Payload.(*events.TaskCreate); ok {
		words = append(words, s.describeStreams(name, p.GetIO()), fmt.Sprintf("bundle=%t mounts=%d", p.GetBundle() == s.Bundle(s.id), len(p.GetRootfs())))
	}
	return strings.Join(words, " ")
}
