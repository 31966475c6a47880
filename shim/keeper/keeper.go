package keeper

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
)

// listenerFD is the socket that the shim's start command passes.
const listenerFD = 3

type keeper struct {
	hello     wire.Hello
	serverDir rendezvous.Dir
	reaper    *child.Reaper
	specTurn  chan struct{} // held by the launch that is in writeSpec

	// mu guards the rest, and the mutable fields of clients, calls, processes and links.
	mu     sync.Mutex
	socket socket
	link   *link // nil between servers

	// What servers have stored here.
	rules   []wire.MethodRule
	records map[string][]byte
	answers map[question]answer

	calls     map[uint64]*call
	lastCall  uint64 // the latest call's ID
	processes map[string]*process
	jobs      int // goroutines that the keeper must stay for
	garbage

	activeClients   int  // connections that are open and not done
	connectionEnded bool // containerd has let go of one at some time
	// activeUntil is when the active ones stop holding the keeper. It is zero
	// unless a connection has been ended and there is no task.
	activeUntil     time.Time
	expectedClients int // connections that start commands have announced
	expectedUntil   time.Time

	shutdown shutdownState
	leaving  bool // it takes no more requests, and exits after the last output
}

// Main runs a keeper with the given command-line arguments, and returns an exit
// code if it cannot. A keeper that has finished its work exits the process.
func Main(args []string) int {
	k := &keeper{
		hello:     wire.Hello{Protocol: wire.Version, Version: version.Version, Env: childEnv()},
		rules:     wire.TaskRules(),
		calls:     map[uint64]*call{},
		records:   map[string][]byte{},
		answers:   map[question]answer{},
		processes: map[string]*process{},
		specTurn:  make(chan struct{}, 1),
	}
	flags := flag.NewFlagSet(version.KeeperBinary, flag.ContinueOnError)
	flags.StringVar(&k.hello.Namespace, "namespace", "", "containerd namespace of the pod")
	flags.StringVar(&k.hello.Group, "id", "", "ID of the pod, or of its only task")
	flags.StringVar(&k.hello.Socket, "socket", "", "path of the socket passed as descriptor 3")
	flags.BoolVar(&k.hello.Debug, "debug", false, "ask the server for debug logs")
	address := flags.String("address", "", "containerd's address")
	showVersion := flags.Bool("version", false, "print the version and exit")
	if err := flags.Parse(args); err != nil {
		return 2
	}
	if *showVersion {
		fmt.Println(version.KeeperBinary, version.Version, version.Revision)
		return 0
	}
	err := errors.New("this program is started by " + version.ShimBinary + ", not by hand")
	if server := os.Getenv(wire.ServerEnv); k.hello.Socket != "" && *address != "" && server != "" {
		err = k.run(*address, strings.Split(server, "\n"))
	}
	stderr.Printf("%v", err)
	return 1
}

// run returns only if the keeper cannot start.
func (k *keeper) run(address string, serverArgv []string) error {
	k.limitGarbage()
	if !awaitBind() {
		return errors.New("the start command has ended without making the socket")
	}
	listener, err := unixsock.Inherit(listenerFD)
	if err != nil {
		return err
	}
	if k.serverDir, err = rendezvous.For(address); err != nil {
		return err
	}
	if k.reaper, err = child.NewReaper(); err != nil {
		return err
	}
	// Separate channels, so that a burst of one signal cannot crowd out another.
	exits, requests := make(chan os.Signal, 1), make(chan os.Signal, 4)
	signal.Notify(exits, unix.SIGCHLD)
	signal.Notify(requests, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGUSR1)

	socketFile, _ := identify(k.hello.Socket)
	k.mu.Lock()
	k.expectClient()
	k.listen(listener, socketFile)
	k.mu.Unlock()
	go k.keepLinked(&launcher{dir: k.serverDir, argv: serverArgv, env: k.hello.Env, reaper: k.reaper})

	for {
		select {
		case <-exits:
			// A SIGTERM goes before the exits that it may have caused.
			for len(requests) > 0 {
				k.handleSignal(<-requests)
			}
			k.reaper.Reap()
		case sig := <-requests:
			k.handleSignal(sig)
		}
	}
}

func (k *keeper) handleSignal(sig os.Signal) {
	switch sig {
	case unix.SIGUSR1:
		stacks := make([]byte, 60<<10)
		stderr.Printf("goroutines:\n%s", stacks[:runtime.Stack(stacks, true)])
	case unix.SIGTERM, unix.SIGINT:
		k.handleSIGTERM()
	}
}

// startJob runs work in the background, and keeps the keeper until it ends.
// Whatever may block goes here. The caller holds mu.
func (k *keeper) startJob(work func()) {
	k.jobs++
	k.countJob()
	go func() {
		work()
		k.mu.Lock()
		defer k.mu.Unlock()
		k.jobs--
		k.leaveIfUnused()
	}()
}

// runAtMost waits for work until the limit, and reports whether it has ended.
// If not, the work goes on: it is for system calls that nothing can interrupt.
func runAtMost(limit time.Duration, work func()) bool {
	done := make(chan struct{})
	go func() {
		work()
		close(done)
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}

// childEnv is the keeper's environment without what was meant for the keeper,
// or for containerd: runc would hand NOTIFY_SOCKET on to the container.
func childEnv() []string {
	env := slices.DeleteFunc(os.Environ(), func(v string) bool {
		name, _, _ := strings.Cut(v, "=")
		return name == "NOTIFY_SOCKET" || name == "GOMAXPROCS" || name == wire.ServerEnv
	})
	return append(env, "GOMAXPROCS=2")
}
