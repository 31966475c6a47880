// Probe does in the guest what the tests cannot do with ctr and the shell.
//
//	probe image                   write the test image's archive
//	probe ledger ROOT NAMESPACE   print a namespace's records and problems as JSON
//	probe remove NAMESPACE ID     wait for a task, delete it and its container, and print its exit code
//	probe collect NAMESPACE       delete every task, which must be stopped, and print their exits as JSON
//	probe churn NAMESPACE PREFIX  run containers for ever, printing a line of JSON for each churn.Report
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/namespaces"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/vm/internal/churn"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == "image":
		err = writeImage()
	case len(args) == 3 && args[0] == "ledger":
		err = printLedger(args[1], args[2])
	case len(args) == 3 && args[0] == "churn":
		err = withClient(args[1], args[2], runChurn)
	case len(args) == 2 && args[0] == "collect":
		err = withClient(args[1], "", collect)
	case len(args) == 3 && args[0] == "remove":
		err = withClient(args[1], args[2], remove)
	default:
		err = errors.New("only the tests of integration/vm run this program")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "probe:", err)
		os.Exit(1)
	}
}

func writeImage() error {
	archive, err := harness.ImageArchive()
	if err == nil {
		_, err = os.Stdout.Write(archive)
	}
	return err
}

func printLedger(root, namespace string) error {
	l, err := ledger.OpenRoot(root)
	if err != nil {
		return err
	}
	listing, err := l.List(ledger.Query{Namespace: namespace})
	if err != nil {
		return err
	}
	var problems []string
	for _, problem := range listing.Problems {
		problems = append(problems, problem.Error())
	}
	return json.NewEncoder(os.Stdout).Encode(map[string]any{"Records": listing.Records, "Problems": problems})
}

func withClient(namespace, argument string, command func(context.Context, *containerd.Client, string) error) error {
	client, err := containerd.New(defaults.DefaultAddress)
	if err != nil {
		return err
	}
	defer client.Close()
	return command(namespaces.WithNamespace(context.Background(), namespace), client, argument)
}

func remove(ctx context.Context, client *containerd.Client, id string) error {
	container, err := client.LoadContainer(ctx, id)
	if err != nil {
		return err
	}
	task, err := container.Task(ctx, nil)
	if err != nil {
		return err
	}
	exit, err := harness.Wait(ctx, task)
	if err != nil {
		return err
	}
	if _, err := task.Delete(ctx); err != nil {
		return err
	}
	fmt.Println(exit.Code)
	return container.Delete(ctx, containerd.WithSnapshotCleanup)
}

func collect(ctx context.Context, client *containerd.Client, _ string) error {
	list, err := client.TaskService().List(ctx, new(tasks.ListTasksRequest))
	if err != nil {
		return err
	}
	exits := map[string]harness.Exit{}
	for _, task := range list.Tasks {
		exits[task.ID] = harness.NewExit(task.ExitStatus, task.ExitedAt.AsTime())
		// This fails for a task that has no container, too.
		if _, err := client.TaskService().Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: task.ID}); err != nil {
			return fmt.Errorf("%s: %w", task.ID, err)
		}
	}
	return json.NewEncoder(os.Stdout).Encode(exits)
}

func runChurn(ctx context.Context, client *containerd.Client, prefix string) error {
	reports, failed := make(chan churn.Report), make(chan error)
	go func() {
		failed <- churn.Run(ctx, client, prefix, reports)
	}()
	for {
		select {
		case report := <-reports:
			if err := json.NewEncoder(os.Stdout).Encode(report); err != nil {
				return err
			}
		case err := <-failed:
			return err
		}
	}
}
