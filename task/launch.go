package task

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/proc"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// processName is the keeper's name for the process that a call launches.
func processName(c *call) string { return strconv.FormatUint(c.id, 10) }

// initPidFile is where the runc shim has it, and node agents look for it.
const initPidFile = "init.pid"

func (pr *process) pidFile() string {
	if pr.isInit() {
		return pr.task.Bundle.Join(initPidFile)
	}
	return pr.task.Bundle.Private(pr.view().now.Name + ".pid")
}

// consoleSocketPrefix is beside the keeper's socket: a bundle's path is too long for one.
func consoleSocketPrefix(s *state.Task) string {
	return filepath.Join(filepath.Dir(s.KeeperSocket), "tty-"+s.RunID+"-")
}

// launch has the keeper connect the process's stdio and run the runtime command
// that creates it. It appends the flags for both, and the container's ID.
func (pr *process) launch(c *call, args []string) (*wire.Result, error) {
	t, v := pr.task, pr.view()
	stdio, temporary, err := planStdio(&v.owner, &v.now)
	if !pr.isInit() {
		temporary = append(temporary, pr.pidFile())
	}
	defer func() {
		for _, path := range temporary {
			_ = os.Remove(path)
		}
	}()
	if err != nil {
		return nil, err
	}

	args = append(args, "--pid-file", pr.pidFile())
	if stdio.ConsoleSocket != "" {
		args = append(args, "--console-socket", stdio.ConsoleSocket)
	}
	m := &wire.Launch{Run: t.command(c, append(args, t.ID)...), Process: v.now.Name, PidFile: pr.pidFile(), Stdio: stdio}
	if pr.isInit() {
		m.Journal = v.owner.Journal()
	}
	return t.pod.step(c.ctx, c, args[0], m)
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

// planStdio translates a client's stdio for the keeper, and makes the files that
// it will open. Those that are temporary can go once it has.
func planStdio(t *state.Task, pr *state.Process) (plan wire.Stdio, temporary []string, err error) {
	u, err := parseOutput(pr.Stdio.Stdout)
	if err != nil {
		return plan, nil, err
	}
	fifoPath := func(name string) string {
		if name = strings.TrimPrefix(name, "fifo://"); name == "" || filepath.IsAbs(name) {
			return name
		}
		return t.Bundle.Join(name)
	}
	plan = wire.Stdio{
		Stdin: fifoPath(pr.Stdio.Stdin),
		UID:   t.IoUID, GID: t.IoGID, SpoolDir: t.Bundle.Work(), SpoolLimit: t.SpoolLimit,
	}
	if pr.Stdio.Terminal {
		plan.ConsoleSocket = consoleSocketPrefix(t) + pr.Name
	}

	switch u.Scheme {
	case "fifo":
		plan.Stdout, plan.Stderr = fifoPath(pr.Stdio.Stdout), fifoPath(pr.Stdio.Stderr)
	case "file":
		plan.Stdout, plan.Stderr = u.Path, u.Path
		err = createLogFile(u.Path)
	default:
		plan.Logger = planLogger(u, t, pr)
		plan.Stdout, plan.Stderr = t.Bundle.Private(pr.Name+".stdout"), t.Bundle.Private(pr.Name+".stderr")
		temporary = []string{plan.Stdout, plan.Stderr}
		for _, path := range temporary {
			if err := unix.Mkfifo(path, 0o600); err != nil && !os.IsExist(err) {
				return plan, temporary, &os.PathError{Op: "mkfifo", Path: path, Err: err}
			}
		}
	}
	return plan, temporary, err
}

func createLogFile(path string) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return fmt.Errorf("log file: %w", err)
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return fmt.Errorf("log file: %w", err)
	}
	return f.Close()
}

func planLogger(u *url.URL, t *state.Task, pr *state.Process) wire.Logger {
	id := t.ID
	if pr.ExecID != "" {
		id = pr.ExecID // as under the runc shim
	}
	logger := wire.Logger{
		Path:       u.Path,
		Env:        []string{"CONTAINER_ID=" + id, "CONTAINER_NAMESPACE=" + t.Namespace},
		MustSignal: u.Scheme == "binary-v2",
	}
	query := u.Query()
	for _, key := range slices.Sorted(maps.Keys(query)) {
		logger.Args = append(logger.Args, key, query.Get(key))
	}
	return logger
}

// adopt learns what there is to know of init while it lives, and puts that in
// the manifest. The commit that announces the pid stores it.
func (t *task) adopt(pid uint32) error {
	identity, _ := proc.Identify(int(pid))
	cgroup, err := runtime.CgroupOf(int(pid))
	keepers, _ := runtime.CgroupOf(t.Keeper.Pid)
	own := err == nil && cgroup.Apart(keepers)
	var before uint64
	if own {
		if err := cgroup.EnableAccounting(); err != nil {
			t.log.WithError(err).Debug("enable cgroup controllers")
		}
		before = cgroup.OOMKills()
	}
	parentBefore := cgroup.ParentOOMKills()

	t.pod.mu.Lock()
	// After its exit the pid may have been another process's.
	if t.init.exited == nil {
		t.InitIdentity, t.Cgroup, t.OwnCgroup = identity, cgroup, own
		t.OOM = state.OOM{Before: before, Reported: before, ParentBefore: parentBefore}
	}
	s := t.Task
	t.pod.mu.Unlock()

	if s.OwnCgroup {
		t.pod.keeper.Send(&wire.Sample{Process: s.Init.Name, Files: cgroup.UsageFiles()})
		t.watchMemory()
	}
	s.Init.Pid = pid
	return failpoint.Around("manifest.pid", s.WriteManifest)
}

// release has the keeper deliver the rest of the process's output and forget it.
// If ctx ends first, the keeper carries on.
func (pr *process) release(ctx context.Context) error {
	name := pr.view().now.Name
	if name == "" {
		return nil
	}
	return failpoint.Around("release", func() error {
		_, err := pr.task.pod.keeper.Order(&wire.Release{Process: name}).Await(ctx)
		return err
	})
}
