// Controller shows a platform's start-up: it takes stock of the sandboxes that it
// left running, and watches them. Restart containerd meanwhile, and it reports
// nothing; with Task.Wait, every sandbox would seem to have exited 255.
//
//	controller [-address SOCKET] [-namespace NAME]
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"sync"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/sandboxshim/sandboxshim/reattach"
)

func main() {
	address := flag.String("address", defaults.DefaultAddress, "containerd's socket")
	namespace := flag.String("namespace", "default", "containerd's namespace")
	flag.Parse()
	if err := watch(context.Background(), *address, *namespace); err != nil {
		log.Fatal(err)
	}
}

func watch(ctx context.Context, address, namespace string) error {
	client, err := containerd.New(address, containerd.WithDefaultNamespace(namespace))
	if err != nil {
		return err
	}
	defer client.Close()

	inventory, err := reattach.New(client, reattach.Options{}).Recover(ctx, func(containerd.Container) cio.Attach {
		return cio.NewAttach(cio.WithStreams(nil, os.Stdout, os.Stderr))
	})
	if err != nil {
		return err
	}
	for _, e := range inventory.Exited {
		fmt.Println(e.Container.ID(), "had exited with", e.Exit.Code)
	}
	for _, e := range inventory.Lost {
		fmt.Println(e.Err)
	}
	for _, e := range inventory.NeverStarted {
		fmt.Println(e.Container.ID(), "was never started")
	}
	var watchers sync.WaitGroup
	for _, e := range inventory.Running {
		fmt.Println(e.Container.ID(), "is running")
		watchers.Go(func() {
			exit, err := e.Run.Wait(ctx)
			if err != nil {
				fmt.Println(err) // Not an exit, so no reason to replace the sandbox.
				return
			}
			fmt.Println(e.Container.ID(), "exited with", exit.Code)
		})
	}
	watchers.Wait()
	return nil
}
