package main

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const (
	recoveryTarget = 2 * time.Millisecond // for each of 1,000 or more tasks
	recoveries     = 5
)

func measureGrowth(ctx context.Context, n *harness.Node, containers int, idle time.Duration) error {
	printHeader("Idle containers, each with a keeper of its own, stdout, stderr and a pending Wait:",
		"Containers", "PSS for each, KiB", "Keepers: PSS, KiB", "threads", "descriptors", "Server: PSS, KiB", "threads", "descriptors", "inotify instances")
	tasks := make([]containerd.Task, containers)
	if err := inStages(containers, []int{1, 10, 25, 50, 100}, func(from, to int) error {
		return each(from, to, 4, func(i int) (err error) {
			tasks[i], err = startIdle(ctx, n, fmt.Sprint("c", i), "")
			return err
		})
	}, func(done int) error {
		keepers, server, err := shimUsage(n)
		printRow(done, (keepers.pssKiB+server.pssKiB)/done, keepers.pssKiB, keepers.threads, keepers.descriptors,
			server.pssKiB, server.threads, server.descriptors, keepers.inotify+server.inotify)
		return err
	}); err != nil {
		return err
	}
	if err := measureIdling(ctx, n, containers, idle); err != nil {
		return err
	}
	return measureRecovery(ctx, n, tasks)
}

func measureIdling(ctx context.Context, n *harness.Node, containers int, idle time.Duration) error {
	keepersBefore, serverBefore, err := shimUsage(n)
	if err != nil {
		return err
	}
	select {
	case <-time.After(idle):
	case <-ctx.Done():
		return ctx.Err()
	}
	keepers, server, err := shimUsage(n)
	printHeader(fmt.Sprintf("%v of idling with %d containers:", idle, containers), "Processes", "CPU time", "Share of one core", "Wake-ups", "PSS after, KiB")
	row := func(name string, before, after usage) {
		cpu := after.cpu - before.cpu
		printRow(name, cpu.Round(10*time.Microsecond), fmt.Sprintf("%.3f%%", 100*cpu.Seconds()/idle.Seconds()), after.wakeUps-before.wakeUps, after.pssKiB)
	}
	row("all keepers", keepersBefore, keepers)
	row("server", serverBefore, server)
	return err
}

// measureRecovery uses Pids, which only a server that has restored the task can answer.
func measureRecovery(ctx context.Context, n *harness.Node, tasks []containerd.Task) error {
	askAll := func() (time.Duration, error) {
		// A node that does not recover would otherwise keep the machine busy for good.
		ctx, cancel := context.WithTimeout(ctx, harness.Patience())
		defer cancel()
		began := time.Now()
		err := each(0, len(tasks), 16, func(i int) error {
			pids, err := tasks[i].Pids(ctx)
			if err != nil || len(pids) != 1 || pids[0].Pid != tasks[i].Pid() {
				return errors.Join(fmt.Errorf("task %s has the pids %v, not %d", tasks[i].ID(), pids, tasks[i].Pid()), err)
			}
			return nil
		})
		return time.Since(began).Round(time.Millisecond), err
	}
	target := recoveryTarget * time.Duration(max(len(tasks), 1000))
	printHeader(fmt.Sprintf("SIGKILL of the server, until each of %d tasks has answered Pids:", len(tasks)),
		"Kill", "Time", "The same calls with no kill", "Under "+target.String())
	for i := range recoveries {
		usual, err := askAll()
		if err != nil {
			return err
		}
		pid, err := n.ServerPid(ctx)
		if err != nil {
			return err
		}
		if err := n.Signal(pid, syscall.SIGKILL); err != nil {
			return err
		}
		took, err := askAll()
		if errdefs.IsDeadlineExceeded(err) {
			printRow(i+1, "over "+took.String(), usual, "**missed**")
			return nil
		} else if err != nil {
			return err
		}
		verdict := "met"
		if took >= target {
			verdict = "**missed**"
		}
		printRow(i+1, took, usual, verdict)
		time.Sleep(2 * time.Second)
	}
	return nil
}
