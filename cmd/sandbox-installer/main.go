// Sandbox-installer is the program of the Helm chart's pods. docs/helm.md describes it.
//
// Under the name sandboxctl, it runs that program on the node.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/installer"
)

// The exit codes that tell more than failure.
const (
	exitRestartFailed = 3
	exitUnhealthy     = 4
	exitTasksRemain   = 5
	exitNeedsTurn     = 6
)

func main() {
	log.SetFlags(0)
	// The work on the node does not heed this, since it must not stop halfway through a restart.
	stopped, _ := signal.NotifyContext(context.Background(), unix.SIGTERM, unix.SIGINT)
	if filepath.Base(os.Args[0]) == "sandboxctl" {
		os.Exit(runOnNode(stopped, wholeNode, "sandboxctl", os.Args[1:]...))
	}
	app := &cli.Command{
		Name: "sandbox-installer", Usage: "put the " + version.RuntimeName + " shim on a Kubernetes node", Version: version.Version,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "address", Usage: "containerd's `SOCKET`", Value: defaults.DefaultAddress, Sources: cli.EnvVars("CONTAINERD_ADDRESS")},
			&cli.StringFlag{Name: "bin-dir", Usage: "the `DIR` for the programs", Value: "/usr/local/bin"},
			&cli.BoolFlag{Name: "rancher", Usage: "k3s or RKE2 runs containerd; this has been tested only against stand-ins"},
			&cli.StringFlag{Name: "config-template", Usage: "edit this `FILE`, from which containerd's configuration is written at each start"},
			&cli.BoolFlag{Name: "dry-run", Usage: "print the change, and make none"},
			&cli.BoolFlag{Name: "default", Usage: "make the handler CRI's default"},
			&cli.BoolFlag{Name: "recover", Usage: "have systemd run 'sandboxctl recover' before containerd", Value: true},
			&cli.StringFlag{Name: "settings", Usage: "the `TEXT` of the settings file"},
			&cli.StringFlag{Name: "restart-command", Usage: "restart containerd with this shell `COMMAND`, not through systemd"},
			&cli.DurationFlag{Name: "restart-timeout", Usage: "how long containerd may take to return", Value: 5 * time.Minute},
		},
		Commands: []*cli.Command{
			{Name: "install", Usage: "install or upgrade the shim", Action: action(installer.Install)},
			{Name: "remove", Usage: "remove the shim, unless tasks remain", Action: action(installer.Remove)},
			doneCommand(), forwardCommand(), feedCommand(),
		},
	}
	app.Flags = append(app.Flags, podFlags()...)
	if err := app.Run(stopped, os.Args); err != nil {
		log.Fatal(err)
	}
}

// action runs twice: in the pod, which has the credentials for the label, and from there on the node.
func action(work func(context.Context, installer.Options) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		if cmd.Args().Present() {
			return fmt.Errorf("unexpected argument %q", cmd.Args().First())
		}
		release := os.Getenv(releaseEnv)
		if release == "" {
			return supervise(ctx, cmd)
		}
		err := work(context.WithoutCancel(ctx), installer.Options{
			Release: release, Address: cmd.String("address"), BinDir: cmd.String("bin-dir"),
			Rancher: cmd.Bool("rancher"), Default: cmd.Bool("default"), Recover: cmd.Bool("recover"), Settings: cmd.String("settings"),
			Template: cmd.String("config-template"), DryRun: cmd.Bool("dry-run"), OutOfTurn: cmd.Bool("out-of-turn"),
			RestartCommand: cmd.String("restart-command"), RestartTimeout: cmd.Duration("restart-timeout"),
		})
		switch {
		case errors.Is(err, installer.ErrRestartFailed):
			return cli.Exit(err, exitRestartFailed)
		case errors.Is(err, installer.ErrUnhealthy):
			return cli.Exit(err, exitUnhealthy)
		case errors.Is(err, installer.ErrTasksRemain):
			return cli.Exit(err, exitTasksRemain)
		case errors.Is(err, installer.ErrNeedsTurn):
			return cli.Exit(err, exitNeedsTurn)
		}
		return err
	}
}
