// Package discovery finds containerd, its root and its configuration, for sandboxctl and the installer.
package discovery

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	containerd "github.com/containerd/containerd/v2/client"

	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

// AnswerTimeout is how long to wait for a process that should answer at once.
const AnswerTimeout = 10 * time.Second

// A Containerd is a client of the daemon that listens on a socket. The caller closes it.
type Containerd struct {
	*containerd.Client
	// Pid is 0 if the daemon is in another pid namespace.
	Pid, UID int
}

// Connect fails at once if nobody listens. It asks the daemon nothing, so the caller can first judge its user.
func Connect(ctx context.Context, socket string) (Containerd, error) {
	peer, err := daemon.Probe(ctx, socket)
	if err != nil {
		return Containerd{}, err
	}
	client, err := containerd.New(socket)
	return Containerd{Client: client, Pid: int(peer.Pid), UID: int(peer.Uid)}, err
}

// Root asks for the daemon's root directory.
func (c Containerd) Root(ctx context.Context) (string, error) { return daemon.Root(ctx, c.Client) }

// Trusted reports whether the caller may run the programs and quote the files that a user's process names.
func Trusted(uid int) bool { return uid == 0 || uid == os.Geteuid() }

// A Process is what /proc tells of a containerd.
type Process struct {
	Env proc.Environment
	// Executable is what a restart runs, which may be newer than what runs now.
	Executable string
	ConfigPath string
	// Unit is the system service of systemd that it is in, if there is one.
	Unit    string
	Started uptime.Instant
}

// Process looks at the daemon's process. The root, which may be unknown, tells where k3s has its configuration.
func (c Containerd) Process(root string) (Process, error) {
	env, err := proc.Environ(c.Pid)
	if err != nil {
		return Process{}, err
	}
	executable, exeErr := proc.Executable(c.Pid)
	cwd, cwdErr := os.Readlink(proc.Path(c.Pid, "cwd"))
	id, idErr := proc.Identify(c.Pid)
	if err := errors.Join(exeErr, cwdErr, idErr); err != nil {
		return Process{}, err
	}
	p := Process{Env: env, Executable: executable, ConfigPath: configPath(proc.Arguments(c.Pid), root), Started: uptime.OfTicks(id.StartTicks)}
	if !filepath.IsAbs(p.ConfigPath) {
		p.ConfigPath = filepath.Join(cwd, p.ConfigPath)
	}
	if SystemdRuns() {
		cgroups, _ := os.ReadFile(proc.Path(c.Pid, "cgroup")) // Without cgroups, there is no unit.
		p.Unit = unitOf(string(cgroups))
	}
	// The process that made the socket may have ended, and its pid gone to anybody.
	if !Trusted(proc.User(c.Pid)) {
		return Process{}, fmt.Errorf("process %d made the socket, but is now another user's", c.Pid)
	}
	return p, nil
}

// unitOf returns the system service in the content of a /proc/PID/cgroup, if there is one.
func unitOf(cgroups string) string {
	for line := range strings.Lines(cgroups) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && fields[1] != "name=systemd" {
			continue
		}
		for name := range strings.SplitSeq(fields[2], "/") {
			if filepath.Ext(name) == ".service" && !strings.HasPrefix(name, "user@") {
				return name
			} else if name != "" && filepath.Ext(name) != ".slice" {
				break
			}
		}
	}
	return ""
}

// SystemdRuns reports whether systemd is the machine's init. runc goes by the same directory.
func SystemdRuns() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}
