//go:build compat

package compat

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A change is something that happens to the host under running containers.
type change struct {
	name string
	// prepare runs before the daemons start.
	prepare func(*site)
	// precede runs when they have started, before any container does.
	precede func(*site)
	apply   func(*site, []*life)
	// applyEach runs just before each container goes on.
	applyEach func(*life)
	// undo runs when the containers have been removed, or have failed to be.
	undo func(*site)

	// cutsOff is the daemon that goes away for a while.
	cutsOff daemonKind
	// fills is the directory that has no room.
	fills place
	// blocksNewTasks is set if containerd cannot make a bundle.
	blocksNewTasks bool
	// endsRunWith is the exit code, if the change ends the containers.
	endsRunWith int
}

type daemonKind int

const (
	containerdDaemon daemonKind = iota + 1
	dockerd
)

// A place is one of containerd's directories.
type place int

const (
	stateDir place = iota + 1
	rootDir
)

func (p place) path(s *site) string {
	if p == stateDir {
		return harness.StateDir
	}
	return s.Root()
}

var (
	stillHost = change{name: "still"}

	// When the clock is set back, all that was written before seems to be from the future.
	clockStepsBack    = clockStep("clock-back", time.Hour)
	clockStepsForward = clockStep("clock-forward", -time.Hour)

	runtimeMoves = change{
		name:    "runtime-moves",
		cutsOff: containerdDaemon,
		prepare: func(s *site) {
			s.Must(os.Remove(filepath.Join(s.BinDir(), "runc")))
			s.Must(os.Symlink(filepath.Join(harness.ToolsDir(), "containerd-shim-runc-v2"), filepath.Join(s.BinDir(), "containerd-shim-runc-v2")))
			s.SetPath(s.installRuntime("v1"))
		},
		apply: func(s *site, lives []*life) {
			s.restartContainerd(lives, func() { s.SetPath(s.installRuntime("v2")) })
			s.Must(os.RemoveAll(filepath.Join(s.Dir, "v1")))
		},
		// The stock shim's containers cannot be removed otherwise.
		undo: func(s *site) { s.installRuntime("v1") },
	}

	stateOutOfBytes  = fullDisk("state-no-bytes", stateDir, useUpBytes, true)
	stateOutOfInodes = fullDisk("state-no-inodes", stateDir, useUpInodes, true)
	rootOutOfBytes   = fullDisk("root-no-bytes", rootDir, useUpBytes, false)
	rootOutOfInodes  = fullDisk("root-no-inodes", rootDir, useUpInodes, true)

	containerdRestarts = change{
		name:    "containerd-restarts",
		cutsOff: containerdDaemon,
		apply:   func(s *site, lives []*life) { s.restartContainerd(lives, func() {}) },
	}

	exitDuringOutage = change{
		name:        "exit-during-outage",
		cutsOff:     containerdDaemon,
		endsRunWith: codeOfFirstRun,
		apply: func(s *site, lives []*life) {
			s.restartContainerd(lives, func() {
				for _, l := range lives {
					l.steps(func() { l.tell("exit during the outage", fmt.Sprint("exit ", codeOfFirstRun)) }, l.awaitReaping)
				}
			})
		},
		// Only a restart tells dockerd of the exits that the stock shim has lost, and lets it remove those containers.
		undo: func(s *site) {
			if s.client.isDocker() && s.runtime == harness.StockRuntime {
				s.restartDockerd(nil)
			}
		},
	}

	dockerdRestarts = change{
		name:    "dockerd-restarts",
		cutsOff: dockerd,
		apply:   (*site).restartDockerd,
	}

	shimIsKilled = change{
		name:        "shim-killed",
		endsRunWith: codeOfSIGKILL,
		applyEach: func(l *life) {
			// Under either shim, a container's parent is the process that serves its pod.
			p, exists := l.Process(l.pid)
			require.True(l.T, exists, "%v has no process", l)
			l.Must(l.Signal(p.Parent, syscall.SIGKILL))
		},
	}

	changes = []change{
		stillHost, clockStepsBack, clockStepsForward, runtimeMoves,
		stateOutOfBytes, stateOutOfInodes, rootOutOfBytes, rootOutOfInodes,
		containerdRestarts, exitDuringOutage, dockerdRestarts, shimIsKilled,
	}
)

func (s *site) restartContainerd(lives []*life, meanwhile func()) {
	s.Down(syscall.SIGTERM)
	for _, l := range lives {
		if l.losesSession() {
			l.loseSession()
		}
	}
	meanwhile()
	s.Up()
	s.driver.awaitContainerd()
}

func (s *site) restartDockerd(lives []*life) {
	d := s.driver.(*dockerDriver).daemon
	d.StopDockerd(syscall.SIGTERM)
	for _, l := range lives {
		l.loseSession()
	}
	d.StartDockerd()
}

// awaitReaping waits until the shim has the container's exit.
func (l *life) awaitReaping() {
	l.Eventually("the container is reaped", func() bool {
		_, exists := l.Process(l.pid)
		return !exists
	})
}

// clockStep shifts the times of files, since the clock itself belongs to the host. A time that a shim has
// already read is out of reach, so the clock also steps once between containerd's start and the shim's.
func clockStep(name string, shift time.Duration) change {
	step := func(s *site) { s.shiftFileTimes(shift) }
	return change{name: name, precede: step, apply: func(s *site, _ []*life) { step(s) }}
}

// shiftFileTimes moves the times of the node's sockets, bundles and state, and of the ledger.
func (s *site) shiftFileTimes(by time.Duration) {
	shift := func(path string, entry fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = entry.Info()
		}
		if err == nil && entry.Name() == "rootfs" {
			return fs.SkipDir
		}
		if err == nil {
			moment := unix.NsecToTimespec(info.ModTime().Add(by).UnixNano())
			err = unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{moment, moment}, unix.AT_SYMLINK_NOFOLLOW)
		}
		// A namespace's file is immutable, and any file may be gone by now.
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EPERM) {
			return nil
		}
		return err
	}
	for _, dir := range []string{"/run", filepath.Dir(s.Address()), s.LedgerDir(), filepath.Join(s.Root(), "io.containerd.runtime.v2.task")} {
		s.Must(filepath.WalkDir(s.HostPath(dir), shift))
	}
}

// installRuntime puts runc in a directory for one version, as RKE2 does, and returns the directory.
func (s *site) installRuntime(version string) string {
	runtime, err := harness.OCIRuntime()
	s.Must(err)
	dir := filepath.Join(s.Dir, version)
	s.Must(os.Mkdir(dir, 0o755))
	s.Must(harness.Install(runtime, filepath.Join(dir, "runc")))
	return dir
}

// fullDisk puts a directory on a tmpfs of its own, and lets useUp fill a directory of ballast in it.
func fullDisk(name string, where place, useUp func(ballast string) error, blocksNewTasks bool) change {
	ballast := func(s *site) string { return s.HostPath(filepath.Join(where.path(s), "ballast")) }
	fill := func(s *site) { require.ErrorIs(s.T, useUp(ballast(s)), syscall.ENOSPC) }
	return change{
		name: name, fills: where, blocksNewTasks: blocksNewTasks,
		prepare: func(s *site) {
			s.Must(s.Mount("tmpfs", where.path(s), "tmpfs", 0, "size=48m,nr_inodes=4096,mode=711"))
			s.Must(os.Mkdir(ballast(s), 0o700))
		},
		apply: func(s *site, _ []*life) {
			if where == rootDir {
				s.reserveDatabasePages()
			}
			fill(s)
		},
		// The removal of one container makes room, which the next must not have.
		applyEach: func(l *life) { fill(l.site) },
		undo:      func(s *site) { s.Must(os.RemoveAll(ballast(s))) },
	}
}

// reserveDatabasePages gives containerd's databases the free pages that they have on a node that is not new.
// Without them it is a matter of chance which of containerd's own writes fail.
func (s *site) reserveDatabasePages() {
	databases, err := filepath.Glob(s.HostPath(s.Root()) + "/*/*.db")
	s.Must(err)
	for _, path := range databases {
		db, err := os.OpenFile(path, os.O_WRONLY, 0)
		s.Must(err)
		s.Must(errors.Join(unix.Fallocate(int(db.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 4<<20), db.Close()))
	}
}

func useUpBytes(ballast string) error {
	file, err := os.OpenFile(filepath.Join(ballast, "bytes"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	for block := make([]byte, 1<<20); err == nil; {
		_, err = file.Write(block)
	}
	return err
}

func useUpInodes(ballast string) error {
	entries, err := os.ReadDir(ballast)
	for i := len(entries); err == nil; i++ {
		err = os.WriteFile(filepath.Join(ballast, strconv.Itoa(i)), nil, 0o600)
	}
	return err
}
