package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// A census finds the keepers and tasks that no server has reported, from the
// process table and the ledger.
type census struct {
	address string
	servers []control.Status
	// keepers are those of every containerd.
	keepers []keeperProcess
}

// A keeperProcess is a keeper as its command line describes it.
type keeperProcess struct {
	pid int
	// reportedPid is the pid by which a server knows it, which differs if containerd has a pid namespace of its own.
	reportedPid                       int
	address, namespace, group, socket string
}

func newCensus(address string, servers []control.Status) census {
	c := census{address: canonical(address), servers: servers}
	pids, _ := proc.All() // Without /proc, no keeper runs either.
	for _, pid := range pids {
		if keeper, ok := asKeeper(pid); ok {
			c.keepers = append(c.keepers, keeper)
		}
	}
	return c
}

func asKeeper(pid int) (keeperProcess, bool) {
	args := proc.Arguments(pid)
	if len(args) == 0 || filepath.Base(args[0]) != version.KeeperBinary {
		return keeperProcess{}, false
	}
	// Anybody can choose a command line, a containerd in a container uses the same
	// paths as ours, and a keeper's child looks like the keeper until its exec.
	if proc.User(pid) != os.Geteuid() || !sharesOurRoot(pid) || slices.Equal(args, proc.Arguments(proc.Parent(pid))) {
		return keeperProcess{}, false
	}
	flag := func(name string) string {
		// Flags and their values alternate, and a value may look like a flag.
		for i := 1; i+1 < len(args); i += 2 {
			if args[i] == name {
				return args[i+1]
			}
		}
		return ""
	}
	return keeperProcess{
		pid: pid, reportedPid: proc.InnermostPid(pid),
		address: canonical(flag("-address")), namespace: flag("-namespace"), group: flag("-id"), socket: flag("-socket"),
	}, true
}

func sharesOurRoot(pid int) bool {
	theirs, theirErr := os.Stat(fmt.Sprintf("/proc/%d/root", pid))
	ours, ourErr := os.Stat("/")
	return theirErr == nil && ourErr == nil && os.SameFile(theirs, ours)
}

// canonical makes /var/run/x and /run/x equal, even if the socket x is gone.
func canonical(socket string) string {
	dir, _ := filepath.EvalSymlinks(filepath.Dir(socket))
	return filepath.Join(cmp.Or(dir, filepath.Dir(socket)), filepath.Base(socket))
}

func (c census) servedPids() map[int]bool {
	pids := map[int]bool{}
	for _, server := range c.servers {
		for _, keeper := range server.Keepers {
			pids[keeper.Pid] = true
		}
	}
	return pids
}

func (c census) unservedKeepers() []keeperProcess {
	served := c.servedPids()
	return slices.DeleteFunc(slices.Clone(c.keepers), func(k keeperProcess) bool { return k.address != c.address || served[k.reportedPid] })
}

// unservedRuns reads the runs of this boot whose tasks exist, and which no server has reported.
func (c census) unservedRuns(ledgerDirs []string) (runs []ledgerfile.Record, _ error) {
	served := map[string]bool{}
	for _, server := range c.servers {
		for _, keeper := range server.Keepers {
			for _, task := range keeper.Tasks {
				served[task.RunID] = true
			}
		}
	}
	boot, err := ledgerfile.BootID()
	errs := []error{err}
	for _, path := range ledgerDirs {
		dir := ledgerfile.Dir(path)
		held, err := dir.Holds()
		errs = append(errs, err)
		for _, key := range held {
			if served[key.RunID] {
				continue
			}
			if file, err := dir.Read(key); err == nil && file.BootID == boot {
				runs = append(runs, file.Record)
			} else if !errors.Is(err, os.ErrNotExist) {
				errs = append(errs, err)
			}
		}
	}
	return runs, errors.Join(errs...)
}

// describeUnserved returns the unserved keepers with their runs. A run that has
// outlived its keeper is listed under a keeper whose pid is 0.
func (c census) describeUnserved(runs []ledgerfile.Record) []keeperStatus {
	tasks := map[keeperProcess][]control.Task{}
	for _, keeper := range c.unservedKeepers() {
		tasks[keeper] = nil
	}
	served := c.servedPids()
	for _, run := range runs {
		task := control.Task{ID: run.ID, RunID: run.RunID, Pid: run.Pid, Status: statusOfRun(run), Identity: run.Identity}
		keeper := c.keeperOf(run)
		// A keeper that is served has made or deleted this task since its server answered.
		if !served[keeper.reportedPid] && (keeper.pid != 0 || task.Status != "stopped" && run.Pid != 0) {
			tasks[keeper] = append(tasks[keeper], task)
		}
	}

	var keepers []keeperStatus
	for keeper, tasks := range tasks {
		problem := whyUnserved(c.servers)
		if keeper.pid == 0 {
			problem = "its keeper is gone"
		}
		slices.SortFunc(tasks, func(a, b control.Task) int { return cmp.Compare(a.ID, b.ID) })
		keepers = append(keepers, keeperStatus{
			Keeper:  control.Keeper{Pid: keeper.pid, Namespace: keeper.namespace, Group: keeper.group, Tasks: tasks},
			Problem: problem,
		})
	}
	slices.SortFunc(keepers, func(a, b keeperStatus) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Group, b.Group))
	})
	return keepers
}

// keeperOf goes by the parent of the run's process, or else by the socket that its bundle names.
func (c census) keeperOf(run ledgerfile.Record) keeperProcess {
	parent := 0
	if !run.Ended() {
		parent = proc.Parent(int(run.Pid))
	}
	address, _ := os.ReadFile(bundle.Dir(run.Bundle).Join("address"))
	socket := strings.TrimPrefix(string(address), "unix://")
	for _, keeper := range c.keepers {
		if keeper.pid == parent || keeper.socket == socket && socket != "" {
			return keeper
		}
	}
	return keeperProcess{namespace: run.Namespace, group: run.ID}
}

// statusOfRun allows for an exit that no server has recorded yet.
func statusOfRun(run ledgerfile.Record) string {
	switch {
	case run.Ended() || run.Pid != 0 && len(proc.Arguments(int(run.Pid))) == 0:
		return "stopped"
	case run.StartedAt.IsZero():
		return "created"
	default:
		return "running"
	}
}

func whyUnserved(servers []control.Status) string {
	if len(servers) == 0 {
		return "no server answers"
	}
	return "the keeper has not attached, or the server cannot restore its pod"
}
