package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	containerd "github.com/containerd/containerd/v2/client"

	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

const (
	// statsPerProbe is the number of Stats calls that a working container gets before each probe.
	statsPerProbe = 15
	// probesPerSample is enough for each sample to have its share of garbage collections.
	probesPerSample = 25
	// settling lets the work that follows the last answer end.
	settling = 600 * time.Millisecond
)

// shimPids lists every process of the shim: the stock shims, or the keepers, the server
// and its helpers. The pids are the caller's, not the node's, since CPU clocks go by those.
func (s *subject) shimPids() (pids []int, err error) {
	node, err := os.Readlink(s.ProcPath(1, "ns/pid"))
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, notPid := strconv.Atoi(entry.Name())
		if namespace, _ := os.Readlink(filepath.Join("/proc", entry.Name(), "ns/pid")); notPid != nil || namespace != node {
			continue
		}
		cmdline, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "cmdline"))
		if program, _, _ := strings.Cut(string(cmdline), "\x00"); strings.HasPrefix(filepath.Base(program), "containerd-shim-") {
			pids = append(pids, pid)
		}
	}
	if err == nil && len(pids) < len(s.residents) {
		err = fmt.Errorf("found %d shim processes for %d containers", len(pids), len(s.residents))
	}
	return pids, err
}

var pssLine = regexp.MustCompile(`(?m)^Pss:\s+(\d+) kB`)

func (s *subject) memory(context.Context) (float64, error) {
	time.Sleep(settling)
	pids, err := s.shimPids()
	if err != nil {
		return 0, err
	}
	return s.pssForEach(pids)
}

// pssForEach divides the processes' PSS among the containers.
func (s *subject) pssForEach(pids []int) (float64, error) {
	total := 0
	for _, pid := range pids {
		rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
		match := pssLine.FindSubmatch(rollup)
		if match == nil {
			return 0, errors.Join(fmt.Errorf("no PSS for process %d", pid), err)
		}
		kib, _ := strconv.Atoi(string(match[1]))
		total += kib
	}
	return float64(total) / float64(len(s.residents)), nil
}

// workingMemory polls and probes the containers in turn, as a kubelet does, before its first sample.
func (s *subject) workingMemory(ctx context.Context) (float64, error) {
	for round := 0; round < s.probes && !s.worked; round++ {
		for _, task := range s.residents {
			for range statsPerProbe {
				if _, err := task.Metrics(ctx); err != nil {
					return 0, err
				}
			}
			if err := s.probe(ctx, task); err != nil {
				return 0, err
			}
		}
	}
	s.worked = true
	return s.memory(ctx)
}

// probe runs an exec with stdout and stderr, as CRI does for a kubelet's probe.
func (s *subject) probe(ctx context.Context, task containerd.Task) error {
	return s.runExec(ctx, task, "echo healthy", s.Streams(nil, io.Discard, io.Discard))
}

func (s *subject) probeCPU(ctx context.Context) (float64, error) {
	pids, err := s.shimPids()
	if err != nil {
		return 0, err
	}
	before, err := cpuTime(pids)
	if err != nil {
		return 0, err
	}
	for range probesPerSample {
		if err := s.probe(ctx, s.residents[0]); err != nil {
			return 0, err
		}
	}
	time.Sleep(settling)
	after, err := cpuTime(pids)
	return milliseconds(after-before) / probesPerSample, err
}

func cpuTime(pids []int) (total time.Duration, _ error) {
	for _, pid := range pids {
		used, err := proc.CPUTime(pid)
		if err != nil {
			return 0, err
		}
		total += used
	}
	return total, nil
}
