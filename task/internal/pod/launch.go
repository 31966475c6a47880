package pod

import (
	"fmt"
	"strconv"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// processName is the keeper's name for the process that a request launches.
func processName(r *replay.Request) string { return strconv.FormatUint(r.ID, 10) }

// launch has the keeper connect the process's stdio, and run the command that creates it.
func (pr *process) launch(r *replay.Request, found disk.Inspection, command runtime.Command) (*wire.Result, error) {
	t := pr.task
	stdio, preparation := planStdio(&t.Task, pr.Process)
	stdio.SpoolDir = found.WorkDir
	// The runtime's output becomes the process's, so its log needs a file.
	pidFile, logFile := t.PidFile(pr.Process), t.Bundle.Private(fmt.Sprintf("%d-%s.log", r.ID, command.Verb))
	m := &wire.Launch{Process: pr.Name, PidFile: pidFile, Stdio: stdio, Run: wire.Run{
		Path: found.Runtime, Args: t.Runtime.Args(logFile, command.Reporting(pidFile, stdio.ConsoleSocket)), Dir: string(t.Bundle), LogFile: logFile,
	}}
	if pr.isInit() {
		// At shutdown, systemd unmounts what is not busy before it sends the SIGTERM that ends the container.
		m.Journal, m.Pin = t.Journal(), t.LedgerDir
	} else {
		m.Temporary = []string{pidFile, pr.SpecFile}
	}
	if pr.Spec != "" {
		m.SpecFile, m.Spec = pr.SpecFile, []byte(pr.Spec)
	}
	fifos, makesFIFOs := preparation.(disk.MakeFIFOs)
	m.Temporary = append(m.Temporary, fifos.Paths...)

	var result *wire.Result
	var err error
	if preparation != nil {
		_, err = replay.OnDisk(r.Job, &t.Task, preparation, disk.UntilDone)
		err = r.Admit(command.Verb, err)
	}
	if t.Init.Status.IsDeleted() {
		err = state.Deleted.Allows(state.Start)
	} else if err == nil {
		result, err = t.step(r, command.Verb, command.Verb, m)
	}
	if result != nil && result.Fault == wire.FaultMissing {
		result, err = t.launchAgain(r, command.Verb, *m)
	}
	if result == nil {
		r.Interrupt()
	}
	// Keepers from version 4 on remove these, once, at the end of a launch. This one may
	// not have got that far, and the FIFOs may have been made a second time since.
	if len(m.Temporary) > 0 && (err != nil || makesFIFOs || t.pod.hello.Protocol < 4) {
		t.removeFiles(r.Job, m.Temporary...)
	}
	return result, err
}

// launchAgain is for a launch that found one of its paths gone. The inspection finds a
// runtime that has moved, and restores the shim's directory if somebody has removed that.
func (t *task) launchAgain(r *replay.Request, verb string, m wire.Launch) (*wire.Result, error) {
	found, step := t.inspect(r.Job), verb+"-moved"
	refusal := r.Err()
	if found.Disowned || t.Init.Status.IsDeleted() {
		refusal = state.Deleted.Allows(state.Start)
	}
	if err := r.Admit(step, refusal); err != nil {
		return nil, err
	}
	m.Run.Path, m.Stdio.SpoolDir = found.Runtime, found.WorkDir
	return t.step(r, step, verb, &m)
}

// adopt learns what there is to know of init while it lives, and puts that in the
// manifest. The commit that announces the pid stores it in the keeper.
func (t *task) adopt(j *replay.Job, pid uint32) error {
	var found state.Task
	t.askKernel(j, func(k Kernel, t *state.Task) {
		t.Init.Pid = pid
		k.Identify(t)
		found = *t
	})
	// After its exit the pid may have been another process's.
	if !t.init.exited() {
		t.InitIdentity, t.Cgroup, t.OwnCgroup, t.OOM = found.InitIdentity, found.Cgroup, found.OwnCgroup, found.OOM
	}
	if t.OwnCgroup {
		t.pod.session.Send(&wire.Sample{Process: t.Init.Name, Files: t.Cgroup.UsageFiles()})
		t.watchMemory()
	}
	_, err := replay.OnDisk(j, t.withPid(pid), disk.SaveManifest{}, disk.UntilDone)
	return err
}

// withPid returns the task as it will be once init's pid has been announced.
func (t *task) withPid(pid uint32) *state.Task {
	soon := t.Task
	soon.Init.Pid = pid
	return &soon
}

// release has the keeper kill the process if need be, deliver the rest of its output and forget it.
func (pr *process) release() *replay.Order {
	if pr.Name == "" {
		return &replay.Order{Done: true}
	}
	return pr.session().Order(&wire.Release{Process: pr.Name})
}

// removeFiles does not wait for the disk.
func (t *task) removeFiles(j *replay.Job, paths ...string) {
	replay.BeginOnDisk(j, &t.Task, disk.Remove{Paths: paths})
}
