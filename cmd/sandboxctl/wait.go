package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/reattach"
)

func waitCommand() *cli.Command {
	return &cli.Command{
		Name:      "wait",
		Usage:     "wait for containers, across restarts of containerd, and print their exit codes",
		ArgsUsage: "ID...",
		Description: "ID may also be a container's name in nerdctl or Docker, a unique prefix of its ID, or containerd://ID.\n" +
			"A run with no authoritative result prints no code, and makes the command fail.",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "rm", Usage: "remove each container once its result is in hand"},
			&cli.DurationFlag{Name: "timeout", Usage: "give up after `DURATION`", DefaultText: "never", Validator: notNegative},
		},
		Action: waitForAll,
	}
}

func notNegative(d time.Duration) error {
	if d < 0 {
		return errors.New("the duration must not be negative")
	}
	return nil
}

type outcome struct {
	exit reattach.Exit
	err  error
}

func known(o outcome) func() outcome { return func() outcome { return o } }

func waitForAll(ctx context.Context, cmd *cli.Command) error {
	references := cmd.Args().Slice()
	if len(references) == 0 {
		return errors.New("wait needs the ID of a container; see 'sandboxctl wait --help'")
	}
	if err := identifiers.Validate(namespace(cmd)); err != nil {
		return fmt.Errorf("invalid namespace: %w", err)
	}
	timeout := cmd.Duration("timeout")
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	if _, err := daemon.Probe(ctx, address(cmd)); errors.Is(err, fs.ErrPermission) {
		return err
	} else if err != nil {
		warn(cmd, fmt.Sprintf("%v; waiting for it", err))
	}
	client, err := containerd.New(address(cmd))
	if err != nil {
		return err
	}
	defer client.Close()

	finder := finder{cmd, client, reattach.New(client, reattach.Options{Root: cmd.String("root")})}
	// Every run is found before any is waited for or removed. All are then watched
	// at once, since the result of another runtime lasts only as long as its task.
	waits := make([]func() outcome, len(references))
	for i, reference := range references {
		if waits[i], err = finder.find(ctx, reference); err != nil {
			waits[i] = known(outcome{err: err})
		}
	}
	outcomes := make([]chan outcome, len(references))
	for i, wait := range waits {
		outcomes[i] = make(chan outcome, 1)
		go func() { outcomes[i] <- wait() }()
	}
	return printOutcomes(cmd, outcomes)
}

func printOutcomes(cmd *cli.Command, outcomes []chan outcome) (failure error) {
	for _, next := range outcomes {
		o := <-next
		if !o.exit.At.IsZero() {
			if _, err := fmt.Fprintln(cmd.Root().Writer, o.exit.Code); err != nil {
				return err
			}
		}
		if errors.Is(o.err, context.DeadlineExceeded) {
			o.err = fmt.Errorf("timed out after %s: %w", cmd.Duration("timeout"), o.err)
		}
		if o.err != nil {
			warn(cmd, o.err)
			failure = errReported
		}
	}
	return failure
}
