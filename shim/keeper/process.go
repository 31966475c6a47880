package keeper

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/descriptors"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stdio"
)

const (
	// spareDescriptors covers one launch, and what the running processes may need:
	// spools, runtime calls, connections from containerd and to the server.
	spareDescriptors = 48
	// handoverWait is how long a launched process may take to become our child.
	handoverWait = 5 * time.Second
)

// process is a container's init or an exec.
type process struct {
	name    string
	journal string
	child   *child.Child
	stdio   *stdio.Set
	close   func() // kills it and closes its stdio; waits if that has begun

	// Guarded by the keeper's mutex.
	samples []string
	exit    *wire.Exited
	settled bool
}

func (p *process) signal(sig unix.Signal) wire.Result {
	if p == nil {
		return outcome(child.ErrExited)
	}
	return outcome(p.child.Signal(sig))
}

// hasExited reports whether the named process has. The caller holds mu.
func (k *keeper) hasExited(name string) bool {
	p := k.processes[name]
	return p != nil && p.exit != nil
}

// launch has the runtime create a process, and adopts it.
func (k *keeper) launch(m *wire.Launch, cancel <-chan struct{}) wire.Result {
	if err := descriptors.Require(spareDescriptors); err != nil {
		return outcome(err)
	}
	streams, err := stdio.Open(m.Stdio, k.reaper, cancel)
	if err != nil {
		return outcome(err)
	}
	p := &process{name: m.Process, journal: m.Journal, stdio: streams}
	p.close = sync.OnceFunc(func() {
		if p.child != nil {
			_ = p.child.Signal(unix.SIGKILL)
		}
		streams.Close()
	})

	watch := k.reaper.Watch()
	defer watch.Close()
	result := k.runCommand(&m.Run, streams.Files, cancel)
	succeeded := result.Fault == wire.FaultNone && result.WaitStatus == 0

	// A runtime that failed may have left a process too, which must not go on
	// unseen. More often it has reaped that, and there is nothing to wait for.
	var deadline time.Time
	if succeeded {
		deadline = time.Now().Add(handoverWait)
	}
	pid, err := readPid(m.PidFile)
	if err == nil {
		p.child, err = watch.Adopt(pid, deadline, func(exit child.Exit) { k.observe(p, exit) })
	}
	if succeeded && err == nil {
		err = streams.Start()
	}
	if succeeded && err != nil {
		result = outcome(err)
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	// The server may have given up on this launch, and would then never release the process.
	select {
	case <-cancel:
		succeeded, result = false, outcome(errInterrupted)
	default:
	}
	if !succeeded || err != nil || k.calls[m.Run.Call] == nil {
		k.aside(p.close)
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

// observe journals and reports an exit. The reaper calls it.
func (k *keeper) observe(p *process, exit child.Exit) {
	exited := &wire.Exited{
		Process:    p.name,
		Pid:        uint32(exit.Pid),
		WaitStatus: uint32(exit.Status),
		UnixNano:   exit.At.UnixNano(),
		CPUTime:    exit.CPUTime,
		MaxRSS:     exit.MaxRSS,
	}
	k.mu.Lock()
	samples := p.samples
	k.mu.Unlock()
	for _, path := range samples {
		content, _ := os.ReadFile(path)
		exited.Samples = append(exited.Samples, string(content))
	}
	if p.journal != "" {
		// The journal matters only if we die before the server has recorded the exit.
		if err := os.WriteFile(p.journal, wire.Frame{Message: exited}.Append(nil), 0o600); err != nil && !os.IsNotExist(err) {
			logf("journal an exit: %v", err)
		}
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	p.exit = exited
	if k.processes[p.name] == p {
		k.report(exited)
	}
}

// release forgets a process once its output is out. The caller holds mu.
func (k *keeper) release(name string, reply func(wire.Result)) {
	p := k.processes[name]
	if p == nil {
		reply(wire.Result{})
		return
	}
	k.aside(func() {
		p.close()
		k.mu.Lock()
		delete(k.processes, name)
		k.mu.Unlock()
		reply(wire.Result{})
	})
}
