// Package shim is the command that containerd runs: its start and delete
// actions, -info, the server and its disk worker. Its recover action is for sandboxctl.
package shim

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/containerd/containerd/v2/pkg/identifiers"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/shim/internal/server"
	"github.com/sandboxshim/sandboxshim/task"
)

// invocation is the command line.
type invocation struct {
	namespace, id, address string
	debug                  bool
}

// validate refuses names that could reach outside a directory.
func (in invocation) validate() error {
	if err := identifiers.Validate(in.namespace); err != nil {
		return fmt.Errorf("-namespace: %w", err)
	}
	if err := identifiers.Validate(in.id); err != nil {
		return fmt.Errorf("-id: %w", err)
	}
	return nil
}

// The disk worker needs the main thread, which only an init function can be sure to get.
func init() { runtime.LockOSThread() }

// Main runs the command with the given arguments, and returns its exit code. Call it from main.
func Main(args []string) int {
	var in invocation
	var config server.Config
	var recovering recovery
	var showVersion bool
	flags := flag.NewFlagSet(filepath.Base(os.Args[0]), flag.ContinueOnError)
	flags.StringVar(&in.namespace, "namespace", "", "containerd namespace of the task")
	flags.StringVar(&in.id, "id", "", "ID of the task")
	flags.StringVar(&in.address, "address", "", "containerd's address")
	flags.BoolVar(&in.debug, "debug", false, "log debug messages")
	flags.String("bundle", "", "the task's bundle, which must also be the working directory")
	flags.String("publish-binary", "", "not used: events go over ttrpc")
	flags.StringVar(&config.TTRPCAddress, "ttrpc-address", "", "for serve and recover: where to send events")
	flags.StringVar(&recovering.root, "root", "", "for recover: containerd's root directory")
	flags.DurationVar(&recovering.limit, "timeout", 0, "for recover: when to give up")
	flags.StringVar(&config.Cgroup, "cgroup", "", "for serve: the cgroup to move to")
	flags.BoolVar(&showVersion, "v", false, "print the version and exit")
	flags.BoolVar(&showVersion, "version", false, "print the version and exit")
	showInfo := flags.Bool("info", false, "read runtime options from stdin, print the runtime's features as protobuf, and exit")
	flags.Usage = func() {
		_, _ = fmt.Fprintf(flags.Output(), "containerd runs this program for the runtime %s.\n\nUsage: %s [flags] start|delete|serve|recover\n",
			version.RuntimeName, flags.Name())
		flags.PrintDefaults()
	}
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		return 2
	}

	if flags.Arg(0) != task.WorkerAction {
		runtime.UnlockOSThread()
	}
	ctx := context.Background()
	var err error
	switch action := flags.Arg(0); {
	case showVersion:
		fmt.Printf("%s:\n  Version:  %s\n  Revision: %s\n  Go version: %s\n", flags.Name(), version.Version, version.Revision, runtime.Version())
	case *showInfo:
		err = info(ctx)
	case action == "start":
		err = start(ctx, in)
	case action == "delete":
		err = deleteTask(ctx, in)
	case action == "serve":
		config.Address, config.TTRPCAddress = in.address, cmp.Or(config.TTRPCAddress, in.address+".ttrpc")
		err = server.Run(ctx, config)
	case action == task.WorkerAction:
		err = task.RunWorker()
	case action == "recover":
		recovering.address, recovering.ttrpcAddress = in.address, cmp.Or(config.TTRPCAddress, in.address+".ttrpc")
		err = recovering.run(ctx)
	default:
		flags.Usage()
		return 2
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", version.RuntimeName, err)
		return 1
	}
	return 0
}
