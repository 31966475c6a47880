// Controller is the kind of program that package steady is for. At start-up it
// reattaches to running processes, and it cleans up after each whose Wait returns.
// Like many real ones, it does so whether or not the status carries an error.
//
//	controller [-steady] [-ignore-cancel] [-cancel] [-keep] CONTAINER[/EXEC]...
//
// It prints "attached", then a line for each process: its name, code, time and error.
// It is a module of its own, so that the root module need not depend on steady.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
)

var (
	cancelled = flag.Bool("cancel", false, "end the context of the Wait calls when start-up is over")
	keep      = flag.Bool("keep", false, "do not clean up")
	// clientOptions is replaced in steady.go. The tests of go.mod also build this file alone.
	clientOptions = func() []containerd.Opt { return nil }
)

func main() {
	flag.Parse()
	if err := run(context.Background(), flag.Args()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, names []string) error {
	options := append(clientOptions(), containerd.WithDefaultNamespace(os.Getenv("CONTAINERD_NAMESPACE")))
	client, err := containerd.New(os.Getenv("CONTAINERD_ADDRESS"), options...)
	if err != nil {
		return err
	}
	defer client.Close()

	startUp, endStartUp := context.WithCancel(ctx)
	defer endStartUp()
	processes, exits := make([]containerd.Process, len(names)), make([]<-chan containerd.ExitStatus, len(names))
	for i, name := range names {
		if processes[i], err = load(startUp, client, name); err != nil {
			return err
		}
		if exits[i], err = processes[i].Wait(startUp); err != nil {
			return err
		}
	}
	if *cancelled {
		endStartUp()
	}
	fmt.Println("attached")

	for i, name := range names {
		status := <-exits[i]
		fmt.Println(name, status.ExitCode(), status.ExitTime().UTC().Format(time.RFC3339Nano), status.Error())
		if !*keep {
			if _, err := processes[i].Delete(ctx, containerd.WithProcessKill); err != nil {
				return err
			}
		}
	}
	return nil
}

func load(ctx context.Context, client *containerd.Client, name string) (containerd.Process, error) {
	id, execID, isExec := strings.Cut(name, "/")
	container, err := client.LoadContainer(ctx, id)
	if err != nil {
		return nil, err
	}
	task, err := container.Task(ctx, nil)
	if err != nil || !isExec {
		return task, err
	}
	return task.LoadProcess(ctx, execID, nil)
}
