package keeper

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/unixsock"
	"github.com/sandboxshim/sandboxshim/internal/version"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
)

const (
	// listenerFD is the socket that the shim's start command passes.
	listenerFD = 3
	// gcPercent trades a little CPU for memory, which every pod pays for.
	gcPercent = 15
)

type keeper struct {
	hello  wire.Hello
	reaper *child.Reaper

	mu        sync.Mutex
	clients   int // connections that have not parted
	calls     map[uint64]*call
	lastCall  uint64
	records   map[string][]byte
	answers   map[question]answer
	processes map[string]*process
	link      *link // nil between servers

	expected    int // connections that start commands have announced
	expiry      *time.Timer
	busy        int       // orders and releases in progress
	dismissedAt time.Time // zero unless Shutdown found no task, and none has come since
	terminating bool
	leaving     bool
}

// Main runs a keeper with the given command-line arguments, and returns an exit
// code if it cannot. A keeper that has finished its work exits the process.
func Main(args []string) int {
	k := &keeper{
		hello:     wire.Hello{Protocol: wire.Version, Version: version.Version, Env: childEnv()},
		calls:     map[uint64]*call{},
		records:   map[string][]byte{},
		answers:   map[question]answer{},
		processes: map[string]*process{},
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
	logf("%v", err)
	return 1
}

// run returns only if the keeper cannot start.
func (k *keeper) run(address string, serverArgv []string) error {
	debug.SetGCPercent(gcPercent)
	listener, err := unixsock.Inherit(listenerFD)
	if err != nil {
		return err
	}
	dir, err := rendezvous.For(address)
	if err != nil {
		return err
	}
	if k.reaper, err = child.NewReaper(); err != nil {
		return err
	}
	// Separate channels, so that a burst of one signal cannot crowd out another.
	exits, requests := make(chan os.Signal, 1), make(chan os.Signal, 4)
	signal.Notify(exits, unix.SIGCHLD)
	signal.Notify(requests, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGUSR1)

	k.mu.Lock()
	k.expectClient()
	k.mu.Unlock()
	go k.acceptClients(listener)
	go k.keepLinked(&launcher{dir: dir, argv: serverArgv, env: k.hello.Env, reaper: k.reaper})

	for {
		select {
		case <-exits:
			k.reaper.Reap()
		case sig := <-requests:
			switch sig {
			case unix.SIGUSR1:
				stacks := make([]byte, 60<<10)
				logf("goroutines:\n%s", stacks[:runtime.Stack(stacks, true)])
			case unix.SIGTERM, unix.SIGINT:
				k.terminate()
			}
		}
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

// logf writes to the bundle's log FIFO. It bypasses os.Stderr, which would wait
// for a reader.
func logf(format string, args ...any) {
	_, _ = unix.Write(unix.Stderr, fmt.Appendf(nil, version.KeeperBinary+": "+format+"\n", args...))
}
