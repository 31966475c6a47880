// Package churn keeps containers starting and exiting in the guest, and reports
// what its client is told, so that the host can hold the ledger to it.
package churn

import (
	"context"
	"fmt"
	"hash/crc32"
	"os/exec"
	"strconv"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const (
	workers = 3
	// An image that containerd had just unpacked would not survive a power cut.
	rootfs = "/usr/local/share/rootfs"
)

// A Report says that a task was created or, if it has an Exit, that Wait returned.
type Report struct {
	ID   string
	Pid  uint32
	Exit *harness.Exit
	// Stalled says that the shim logged giving up the wait for the disk before it told of the exit.
	Stalled bool
}

// ExitCode is the code with which the container of that ID exits.
func ExitCode(id string) uint32 { return crc32.ChecksumIEEE([]byte(id)) % 256 }

// Survivor is the ID of the one container that never exits.
func Survivor(prefix string) string { return prefix + "-survivor" }

// Run returns only on failure. The containers' IDs start with prefix.
func Run(ctx context.Context, client *containerd.Client, prefix string, reports chan<- Report) error {
	if _, _, err := start(ctx, client, Survivor(prefix), reports, "pause"); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for worker := range workers {
		group.Go(func() error {
			// Staggered workers are in different steps when the power goes.
			time.Sleep(time.Duration(worker) * time.Second)
			for n := 0; ; n++ {
				id := fmt.Sprintf("%s-%d-%d", prefix, worker, n)
				if err := lifecycle(ctx, client, id, reports); err != nil {
					return fmt.Errorf("%s: %w", id, err)
				}
			}
		})
	}
	return group.Wait()
}

func lifecycle(ctx context.Context, client *containerd.Client, id string, reports chan<- Report) error {
	container, task, err := start(ctx, client, id, reports, "exit", strconv.Itoa(int(ExitCode(id))))
	if err != nil {
		return err
	}
	exit, err := harness.Wait(ctx, task)
	if err != nil {
		return err
	}
	reports <- Report{ID: id, Pid: task.Pid(), Exit: &exit, Stalled: stalled(id, exit)}
	if _, err := task.Delete(ctx); err != nil {
		return err
	}
	return container.Delete(ctx)
}

// stalled reports whether containerd's log has the shim's complaint about this
// container. Looking takes time, so it is done only for an exit that came late.
func stalled(id string, exit harness.Exit) bool {
	return time.Since(exit.At) >= time.Second &&
		exec.Command("sh", "-c", `journalctl --sync; journalctl --boot --unit containerd | grep 'the disk has stalled' | grep -qw -- "$0"`, id).Run() == nil
}

func start(ctx context.Context, client *containerd.Client, id string, reports chan<- Report, steps ...string) (containerd.Container, containerd.Task, error) {
	container, err := client.NewContainer(ctx, id,
		containerd.WithRuntime(harness.Runtime(), nil),
		containerd.WithNewSpec(oci.WithRootFSPath(rootfs), oci.WithProcessArgs(append([]string{"/workload"}, steps...)...)),
	)
	if err != nil {
		return nil, nil, err
	}
	task, err := container.NewTask(ctx, cio.NullIO)
	if err != nil {
		return nil, nil, err
	}
	reports <- Report{ID: id, Pid: task.Pid()}
	return container, task, task.Start(ctx)
}
