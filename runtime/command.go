package runtime

import (
	"slices"
	"strconv"

	"github.com/containerd/containerd/api/types/runc/options"
	"golang.org/x/sys/unix"
)

// Command is what the runtime is asked to do.
type Command struct {
	Verb     string
	flags    []string
	operands []string
}

func command(verb string, operands ...string) Command { return Command{Verb: verb, operands: operands} }

// with adds a flag and its value, unless that is empty.
func (c Command) with(flag, value string) Command {
	if value != "" {
		c.flags = append(slices.Clip(c.flags), flag, value)
	}
	return c
}

// when adds a flag that takes no value.
func (c Command) when(set bool, flag string) Command {
	if set {
		c.flags = append(slices.Clip(c.flags), flag)
	}
	return c
}

// Stdout is a log file that needs no room on a disk. Leaving --log out would do
// for runc, but wrappers count on that flag, and may send stderr elsewhere.
const Stdout = "/proc/self/fd/1"

// Args returns the runtime's arguments for a command that logs to logFile.
func (r OCI) Args(logFile string, c Command) []string {
	global := Command{}.with("--root", r.Root).with("--log", logFile).with("--log-format", "json").when(r.SystemdCgroup, "--systemd-cgroup")
	return slices.Concat(global.flags, []string{c.Verb}, c.flags, c.operands)
}

// Create makes a container, whose init waits for Start.
func (r OCI) Create(id, bundle string) Command {
	return command("create", id).with("--bundle", bundle).when(r.NoPivotRoot, "--no-pivot").when(r.NoNewKeyring, "--no-new-keyring")
}

// Restore makes and starts a container from a checkpoint, which may have a parent.
func (r OCI) Restore(id, bundle, image, parent, work string) Command {
	return command("restore", id).with("--bundle", bundle).when(r.NoPivotRoot, "--no-pivot").when(true, "--detach").when(true, "--no-subreaper").
		with("--image-path", image).with("--work-path", work).with("--parent-path", parent)
}

// Exec starts one more process in a container.
func Exec(id, specFile string) Command {
	return command("exec", id).with("--process", specFile).when(true, "--detach")
}

// Reporting tells Create, Restore or Exec where to leave the new process's pid, and its terminal if it has one.
func (c Command) Reporting(pidFile, consoleSocket string) Command {
	return c.with("--pid-file", pidFile).with("--console-socket", consoleSocket)
}

// Start lets a container's init run its program.
func Start(id string) Command { return command("start", id) }

// State prints a container's specs.State.
func State(id string) Command { return command("state", id) }

// Pids prints a container's pids as a JSON array.
func Pids(id string) Command { return command("ps", id).with("--format", "json") }

// Pause freezes a container.
func Pause(id string) Command { return command("pause", id) }

// Resume thaws a container.
func Resume(id string) Command { return command("resume", id) }

// Update changes a container's limits to the specs.LinuxResources in a file.
func Update(id, resourcesFile string) Command {
	return command("update", id).with("--resources", resourcesFile)
}

// Kill signals a container's init, or all of its processes.
func Kill(id string, signal unix.Signal, all bool) Command {
	return command("kill", id, strconv.Itoa(int(uint32(signal)))).when(all, "--all")
}

// Delete removes a container. Only by force does it remove one that has started and not stopped.
func Delete(id string, force bool) Command { return command("delete", id).when(force, "--force") }

// Checkpoint saves a container's processes in the directory image.
func Checkpoint(id, image, work string, o *options.CheckpointOptions) Command {
	c := command("checkpoint", id).with("--image-path", image).with("--work-path", work).
		with("--parent-path", o.GetParentPath()).with("--manage-cgroups-mode", o.GetCgroupsMode()).
		when(o.GetOpenTcp(), "--tcp-established").when(o.GetExternalUnixSockets(), "--ext-unix-sk").
		when(o.GetTerminal(), "--shell-job").when(o.GetFileLocks(), "--file-locks").when(!o.GetExit(), "--leave-running")
	for _, namespace := range o.GetEmptyNamespaces() {
		c.flags = append(c.flags, "--empty-ns", namespace)
	}
	return c
}
