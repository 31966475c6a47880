package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/installer"
	"github.com/sandboxshim/sandboxshim/internal/rollout"
	"github.com/sandboxshim/sandboxshim/internal/sys/backoff"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// doneFile is in the container's own file system, so a restarted container begins without it.
const doneFile = "/done"

// removalPause lies between the tries of a removal that waits for pods, each of which the log names.
const removalPause = 30 * time.Second

// podFlags are those that only the chart gives.
func podFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "node", Usage: "keep the Node `NAME` up to date, and stay until SIGTERM"},
		&cli.StringFlag{Name: "namespace", Usage: "the pod's `NAMESPACE`"},
		&cli.StringFlag{Name: "pod", Usage: "the pod's `NAME`"},
		&cli.StringFlag{Name: "daemonset", Usage: "the `NAME` of the pod's DaemonSet"},
		&cli.StringFlag{Name: "turns", Usage: "the `NAME` of the ConfigMap in which nodes take turns"},
		&cli.StringFlag{Name: "startup-taint", Usage: "take the taint with this `KEY` off the node when it is ready"},
		&cli.Uint16Flag{Name: "metrics-port", Usage: "measure the node for the forwarder on this `PORT`"},
		&cli.BoolFlag{Name: "feed-agent", Usage: "read the ledger for the node's agent"},
		&cli.BoolFlag{Name: "out-of-turn", Hidden: true},
	}
}

func doneCommand() *cli.Command {
	return &cli.Command{Name: "done", Usage: "succeed once this container has done its work", Action: func(context.Context, *cli.Command) error {
		if _, err := os.Stat(doneFile); err != nil {
			return errors.New("the node is waiting for its turn, is being changed, or has failed: see the container's log")
		}
		return nil
	}}
}

// supervise runs in the pod. It has the work done on the node, and tells the API server the result.
func supervise(ctx context.Context, cmd *cli.Command) error {
	code := 0
	work := func(inTurn bool) error {
		args := os.Args[1:]
		if !inTurn {
			args = append([]string{"--out-of-turn"}, args...)
		}
		code = runOnNode(ctx, wholeNode, "sandbox-installer", args...)
		switch code {
		case 0:
			return nil
		case exitRestartFailed:
			return installer.ErrRestartFailed
		case exitUnhealthy:
			return rollout.ErrUnfit
		case exitNeedsTurn:
			return rollout.ErrNeedsTurn
		case exitTasksRemain:
			return rollout.ErrInUse
		}
		return fmt.Errorf("the installer ended with status %d", code)
	}
	if cmd.String("node") == "" || cmd.Bool("dry-run") {
		_ = work(true)
		return cli.Exit("", code)
	}

	api, err := rollout.InPod()
	if err != nil {
		return err
	}
	member := &rollout.Member{
		API: api, Node: cmd.String("node"), Namespace: cmd.String("namespace"), Pod: cmd.String("pod"),
		DaemonSet: cmd.String("daemonset"), Turns: cmd.String("turns"), StartupTaint: cmd.String("startup-taint"),
	}
	p := pod{member: member, work: work, removes: cmd.Name == "remove", doneFile: doneFile}
	if port := cmd.Uint16("metrics-port"); port != 0 {
		p.measure = func(ctx context.Context) int { return measureNode(ctx, port) }
	}
	if cmd.Bool("feed-agent") {
		p.feed = func(ctx context.Context) int { return feedAgent(ctx, cmd) }
	}
	return p.run(ctx)
}

// A pod is what the privileged container does until SIGTERM.
type pod struct {
	member interface {
		Install(context.Context, rollout.Work) error
		Remove(context.Context, rollout.Work) error
		Replace(context.Context) error
		KeepUntainted(context.Context)
	}
	work     rollout.Work
	removes  bool
	doneFile string
	// measure and feed run a program each, and are nil if the chart has turned it off.
	measure, feed func(context.Context) (exitCode int)
}

// run tries again by itself, because the kubelet's back-off would leave the node without its metrics and its feed.
func (p pod) run(ctx context.Context) error {
	// The container's end would kill the feed before it has removed its socket.
	var feeding sync.WaitGroup
	defer feeding.Wait()
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	if p.measure != nil {
		go keepRunning(ctx, "sandboxctl metrics", p.measure)
	}
	if p.feed != nil {
		feeding.Go(func() { keepRunning(ctx, "the agent's feed", p.feed) })
	}

	change := p.install
	if p.removes {
		change = p.remove
	}
	err := change(ctx)
	switch {
	case err == nil:
		if err := os.WriteFile(p.doneFile, nil, 0o644); err != nil {
			return err
		}
		p.member.KeepUntainted(ctx)
	case errors.Is(err, installer.ErrRestartFailed):
		// The kubelet would run a container that fails again and again, with an outage of containerd each time.
		log.Print("to try again, delete this pod")
		<-ctx.Done()
	}
	return err
}

func (p pod) install(ctx context.Context) error {
	for pauses := backoff.New(5*time.Second, 5*time.Minute); ; {
		err := p.member.Install(ctx, p.work)
		if err == nil || errors.Is(err, installer.ErrRestartFailed) || !awaitRetry(ctx, err, pauses.Next()) {
			return err
		}
	}
}

func (p pod) remove(ctx context.Context) error {
	for {
		err := p.member.Remove(ctx, p.work)
		if errors.Is(err, rollout.ErrInUse) && runsUnderShim() {
			log.Print("this pod is one of those tasks, so it makes way for one under the default handler")
			return errors.Join(err, p.member.Replace(ctx))
		}
		if !errors.Is(err, rollout.ErrInUse) || !awaitRetry(ctx, err, removalPause) {
			return err
		}
	}
}

func keepRunning(ctx context.Context, name string, program func(context.Context) (exitCode int)) {
	for pauses := backoff.New(time.Second, time.Minute); ; {
		if err := fmt.Errorf("%s ended with status %d", name, program(ctx)); !awaitRetry(ctx, err, pauses.Next()) {
			return
		}
	}
}

// awaitRetry logs a failure and pauses. It returns false if the pod is leaving.
func awaitRetry(ctx context.Context, failure error, pause time.Duration) bool {
	if ctx.Err() != nil {
		return false
	}
	log.Printf("%v; trying again in %v", failure, pause)
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pause):
		return true
	}
}

// runsUnderShim reports whether the pod began while the shim was the node's default.
func runsUnderShim() bool {
	parent := proc.Arguments(os.Getppid())
	return len(parent) > 0 && filepath.Base(parent[0]) == version.KeeperBinary
}
