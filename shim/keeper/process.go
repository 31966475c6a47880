package keeper

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/descriptors"
	"github.com/sandboxshim/sandboxshim/internal/sys/mountpin"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stdio"
)

// spareDescriptors covers one launch, and what the running processes may need:
// spools, relays, runtime calls, connections from containerd and to the server.
const spareDescriptors = 48

// process is a container's init or an exec.
type process struct {
	name    string
	journal string
	child   *child.Child
	stdio   *stdio.Set
	unpin   func()

	// Guarded by the keeper's mutex.
	samples []string
	exit    *wire.Exited
	settled bool // a server has recorded the exit
}

func (p *process) signal(sig unix.Signal) wire.Result {
	if p == nil {
		return resultOf(child.ErrExited)
	}
	return resultOf(p.child.Signal(sig))
}

// end kills the process if it lives, and delivers the rest of its output.
func (p *process) end() {
	if p.child != nil {
		_ = p.child.Signal(unix.SIGKILL)
	}
	p.stdio.Drain()
}

// hasExited reports whether the named process has exited. The caller holds mu.
func (k *keeper) hasExited(name string) bool {
	p := k.processes[name]
	return p != nil && p.exit != nil
}

// launch has the runtime create a process, and adopts it.
func (k *keeper) launch(m *wire.Launch, cancel <-chan struct{}) wire.Result {
	// After a failure here the server may try again, so the client's streams must not have been opened and closed.
	if result := k.writeSpec(m, cancel); result.Fault != wire.FaultNone {
		return result
	}
	defer func() {
		for _, path := range m.Temporary {
			_ = os.Remove(path)
		}
	}()
	if err := descriptors.Require(spareDescriptors); err != nil {
		return resultOf(err)
	}
	streams, err := stdio.Open(m.Stdio, m.Run.Dir, k.reaper, cancel)
	if err != nil {
		return resultOf(err)
	}
	p := &process{name: m.Process, journal: m.Journal, stdio: streams, unpin: mountpin.Hold(m.Pin)}

	watch := k.reaper.Watch()
	defer watch.Close()
	// An interruption kills the whole group, so that a failed launch leaves no process.
	result := k.runCommand(&m.Run, streams.Files, cancel, (*child.Child).KillGroup)
	succeeded := result.Fault == wire.FaultNone && result.WaitStatus == 0

	// A runtime that failed may have left a process too, which is adopted in order
	// to kill it. Usually the runtime has reaped that, so it is not waited for.
	var deadline time.Time
	if succeeded {
		deadline = time.Now().Add(limits.Handover)
	}
	pid, err := readPid(m.PidFile)
	if err == nil {
		p.child, err = watch.Adopt(pid, deadline, func(exit child.Exit) { k.observe(p, exit) })
	}
	if succeeded && err == nil {
		err = streams.Start()
	}
	if succeeded && err != nil {
		result = resultOf(err)
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	// The server may have given up on this launch, and would then never release the process.
	select {
	case <-cancel:
		succeeded, result = false, resultOf(errInterrupted)
	default:
	}
	if !succeeded || err != nil || k.calls[m.Run.Call] == nil {
		k.startJob(func() {
			p.unpin()
			p.end()
			p.stdio.Close()
		})
		return result
	}
	k.processes[p.name] = p
	if p.exit != nil {
		k.report(p.exit)
	}
	result.Pid = uint32(pid)
	return result
}

func readPid(path string) (int, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return 0, fmt.Errorf("the runtime left no pid: %w", err)
	}
	pid, err := strconv.Atoi(string(bytes.TrimSpace(content)))
	if err != nil || pid <= 0 {
		return 0, fmt.Errorf("the runtime left %q in %s, not a pid", content, path)
	}
	return pid, nil
}

// observe journals and reports an exit. The reaper calls it with no lock held, and
// reaps the process when it returns.
func (k *keeper) observe(p *process, exit child.Exit) {
	exited := &wire.Exited{
		Process:    p.name,
		Pid:        uint32(exit.Pid),
		WaitStatus: uint32(exit.Status),
		UnixNano:   exit.At.UnixNano(),
		Uptime:     int64(exit.Uptime),
		CPUTime:    exit.CPUTime,
		MaxRSS:     exit.MaxRSS,
	}
	k.mu.Lock()
	samples := p.samples
	exited.MayBeShutdown = k.shutdown.isSuspected()
	k.mu.Unlock()
	if len(samples) > 0 {
		var contents []string
		if runAtMost(limits.ExitFile, func() { contents = readSamples(samples) }) {
			exited.Samples = contents
		}
	}
	p.writeJournal(exited)

	if p.journal != "" {
		p.stdio.SaveUnread()
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	p.exit = exited
	if k.processes[p.name] == p {
		k.report(exited)
	}
}

func readSamples(paths []string) (contents []string) {
	for _, path := range paths {
		content, _ := os.ReadFile(path)
		contents = append(contents, string(content))
	}
	return contents
}

// writeJournal does not wait long for a stalled disk. The journal matters only if
// the keeper dies before the server has recorded the exit, so reporting that is better.
func (p *process) writeJournal(exited *wire.Exited) {
	if p.journal != "" && !runAtMost(limits.ExitFile, func() {
		if err := os.WriteFile(p.journal, wire.Frame{Message: exited}.Append(nil), 0o600); err != nil && !os.IsNotExist(err) {
			stderr.Printf("journal an exit: %v", err)
		}
	}) {
		stderr.Printf("reporting an exit before it is in %s, whose file system has stalled", p.journal)
	}
}

// release forgets a process once its output is out. The caller holds mu.
func (k *keeper) release(p *process, reply pendingReply) {
	k.startJob(func() {
		p.unpin()
		p.end()
		k.mu.Lock()
		delete(k.processes, p.name)
		k.mu.Unlock()
		reply.send(wire.Result{})
		// The keeper stays for a stream that is blocked in the kernel. It could not
		// finish exiting anyway, and a log file may yet get its last write.
		p.stdio.Close()
	})
}
