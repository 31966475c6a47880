package main

import (
	"context"
	"log"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/installer"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

func restoreHandlerCommand() *cli.Command {
	return &cli.Command{
		Name:        "restore-handler",
		Usage:       "put the Helm chart's handler back into containerd's configuration",
		Description: "Run it before containerd starts. It does nothing on a node that the chart has not set up.",
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if err := atMostArguments(cmd, 0); err != nil {
				return err
			}
			root, err := findRoot(ctx, cmd)
			if err != nil {
				return err
			}
			// containerd waits for this, and has to check the files a few times. systemd would fail its start after 90 s.
			ctx, cancel := context.WithTimeout(ctx, 3*discovery.AnswerTimeout)
			defer cancel()
			log.SetFlags(0)
			return installer.RestoreHandler(ctx, root)
		},
	}
}
