package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

const (
	stockShim = "containerd-shim-runc-v2"
	// attachWait is more than a keeper takes to notice a server's end and find the next.
	attachWait = 3 * time.Second
)

// checkShim checks each copy of the shim that containerd would start.
func (c *checkup) checkShim(ctx context.Context, d daemonView) {
	var shims []string
	for _, handler := range d.handlers {
		if isProgram(handler.Path) {
			shims = append(shims, handler.Path)
		}
	}
	// After a reboot, containerd looks a container's runtime up by its type, whatever the handler's runtime_path.
	if byName := findShim(d.Env.Get("PATH"), d.Executable); byName != "" {
		shims = append(shims, byName)
	} else if len(shims) == 0 || slices.ContainsFunc(d.handlers, discovery.Handler.HasOwnType) {
		c.fault("shim", fmt.Sprintf("%s is not on %s", version.ShimBinary, d.describePath()), "install it there under that name")
	}
	slices.Sort(shims)
	for _, shim := range slices.Compact(shims) {
		c.checkShimAndKeeper(ctx, d, shim)
	}
}

func (c *checkup) checkShimAndKeeper(ctx context.Context, d daemonView, shim string) {
	const reinstall = "install the shim and its keeper again, from one build"
	output, err := runProgram(ctx, d.Env, shim, "-version")
	shimVersion := wordAfter(output, "Version:")
	if err == nil && shimVersion == "" {
		err = fmt.Errorf("%s does not state its version", shim)
	}
	if err != nil {
		c.fault("shim", err, reinstall)
		return
	}
	c.ok("shim", "%s, version %s", shim, shimVersion)

	target, _ := filepath.EvalSymlinks(shim)
	keeper := findProgram(version.KeeperBinary, filepath.Dir(cmp.Or(target, shim)), filepath.Dir(shim))
	if keeper == "" {
		c.fault("keeper", fmt.Sprintf("%s is not beside %s", version.KeeperBinary, shim), "install it in "+filepath.Dir(shim))
		return
	}
	output, err = runProgram(ctx, d.Env, keeper, "-version")
	switch keeperVersion := wordAfter(output, version.KeeperBinary); {
	case err != nil:
		c.fault("keeper", err, reinstall)
	case keeperVersion != shimVersion:
		c.warning("keeper", fmt.Sprintf("%s has version %q, unlike the shim", keeper, keeperVersion), reinstall)
	default:
		c.ok("keeper", "%s, version %s", keeper, keeperVersion)
	}
}

func (c *checkup) checkServers(ctx context.Context, socket string) {
	servers, err := control.Statuses(ctx, socket)
	unserved := newCensus(socket, servers).unservedKeepers()
	// A keeper that has just started, or whose server has, is about to attach.
	for deadline := time.Now().Add(attachWait); err == nil && len(unserved) > 0 && time.Now().Before(deadline); {
		time.Sleep(attachWait / 10)
		servers, err = control.Statuses(ctx, socket)
		still := newCensus(socket, servers).unservedKeepers()
		unserved = slices.DeleteFunc(unserved, func(k keeperProcess) bool { return !slices.Contains(still, k) })
	}
	switch {
	case err != nil:
		c.fault("server", err, "run sandboxctl as containerd's user; if the server hangs, kill it, which harms no container")
	case len(unserved) > 0:
		c.fault("server", fmt.Sprintf("%s without a server, among them pid %d of %s/%s: %s",
			counted(len(unserved), "keeper"), unserved[0].pid, unserved[0].namespace, unserved[0].group, whyUnserved(servers)),
			"look in containerd's log for the cause; if a server runs, kill it, which harms no container; leave the keepers alone")
	case len(servers) == 0:
		c.ok("server", "not running; it starts with the first task")
	}
	for _, s := range servers {
		running, runningErr := os.Stat(proc.Path(s.Server.Pid, "exe"))
		installed, installedErr := os.Stat(s.Server.Executable)
		what := fmt.Sprintf("pid %d, version %s", s.Server.Pid, s.Server.Version)
		if runningErr == nil && installedErr == nil && !os.SameFile(running, installed) {
			c.warning("server", what+", is not the installed "+s.Server.Executable, "run 'sandboxctl upgrade'")
		} else {
			c.ok("server", "%s, %s", what, counted(len(s.Keepers), "keeper"))
		}
	}
}

func (c *checkup) checkRuntime(ctx context.Context, d daemonView, configured string) {
	const remedy = "install it, or name another OCI runtime in the settings file"
	name := cmp.Or(configured, "runc")
	program, problem := name, name+" is not a program"
	if !strings.Contains(name, "/") {
		program, problem = findProgram(name, filepath.SplitList(d.Env.Get("PATH"))...), name+" is not on "+d.describePath()
	}
	if !isProgram(program) {
		c.fault("runtime", problem, remedy)
	} else if output, err := runProgram(ctx, d.Env, program, "--version"); err != nil {
		c.fault("runtime", err, remedy)
	} else {
		first, _, _ := strings.Cut(output, "\n")
		c.ok("runtime", "%s, %s", program, first)
	}
}

// findShim looks where a containerd with this PATH and executable does: on its PATH, then
// beside itself. The shim may also stand in for the stock one.
func findShim(searchPath, executable string) string {
	dirs := append(filepath.SplitList(searchPath), filepath.Dir(executable))
	if shim := findProgram(version.ShimBinary, dirs...); shim != "" {
		return shim
	}
	if standIn := findProgram(stockShim, dirs...); discovery.IsShim(standIn) {
		return standIn
	}
	return ""
}

func (d daemonView) describePath() string {
	if d.borrowed {
		return "this shell's PATH, " + d.Env.Get("PATH")
	}
	return "containerd's PATH, " + d.Env.Get("PATH")
}

func runProgram(ctx context.Context, env []string, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, discovery.AnswerTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env, cmd.WaitDelay = env, time.Second
	output, err := cmd.CombinedOutput()
	text := strings.TrimSpace(string(output))
	if err != nil {
		return "", fmt.Errorf("%s fails: %w, saying %.200q", cmd, err, text)
	}
	return text, nil
}

func findProgram(name string, dirs ...string) string {
	for _, dir := range dirs {
		if program := filepath.Join(dir, name); filepath.IsAbs(dir) && isProgram(program) {
			return program
		}
	}
	return ""
}

func isProgram(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}

func wordAfter(text, label string) string {
	_, rest, _ := strings.Cut(text, label)
	for word := range strings.FieldsSeq(rest) {
		return word
	}
	return ""
}
