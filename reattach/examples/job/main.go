// Job runs a short job from an image that containerd has, and exits with its code.
// Its driver says "container exited" as soon as the output ends, which may be
// before there is a result. Deleting the sandbox on that word would lose it.
//
//	job [-address SOCKET] [-namespace NAME] IMAGE ID COMMAND...
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"

	"github.com/sandboxshim/sandboxshim/reattach"
)

func main() {
	address := flag.String("address", defaults.DefaultAddress, "containerd's socket")
	namespace := flag.String("namespace", "default", "containerd's namespace")
	flag.Parse()
	if flag.NArg() < 3 {
		log.Fatal("usage: job [-address SOCKET] [-namespace NAME] IMAGE ID COMMAND...")
	}
	client, err := containerd.New(*address, containerd.WithDefaultNamespace(*namespace))
	if err != nil {
		log.Fatal(err)
	}
	exit, err := runJob(context.Background(), client, flag.Arg(0), flag.Arg(1), flag.Args()[2:])
	if err != nil {
		log.Fatal(err) // With reattach.ErrOverdue, the sandbox is still there to look at.
	}
	os.Exit(int(exit.Code))
}

func runJob(ctx context.Context, client *containerd.Client, imageName, id string, command []string) (reattach.Exit, error) {
	image, err := client.GetImage(ctx, imageName)
	if err != nil {
		return reattach.Exit{}, err
	}
	container, err := client.NewContainer(ctx, id,
		containerd.WithRuntime("io.containerd.sandbox.v2", nil),
		containerd.WithNewSnapshot(id, image),
		containerd.WithNewSpec(oci.WithImageConfigArgs(image, command)))
	if err != nil {
		return reattach.Exit{}, err
	}
	task, err := container.NewTask(ctx, cio.NewCreator(cio.WithStreams(nil, os.Stdout, os.Stderr)))
	if err != nil {
		return reattach.Exit{}, errors.Join(err, container.Delete(ctx, containerd.WithSnapshotCleanup))
	}
	run, err := reattach.New(client, reattach.Options{}).Track(ctx, container, task)
	if err != nil {
		return reattach.Exit{}, err
	}
	if err := task.Start(ctx); err != nil {
		return reattach.Exit{}, err
	}
	go func() { // The driver.
		task.IO().Wait()
		run.ReportEnded(errors.New("driver: container exited"))
	}()
	return run.WaitAndRemove(ctx)
}
