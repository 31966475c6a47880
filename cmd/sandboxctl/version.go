package main

import (
	"cmp"
	"context"
	goruntime "runtime"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
)

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:        "version",
		Usage:       "print the version of this program",
		Description: "For the versions of the running server and keepers, see 'sandboxctl status'.",
		Flags:       []cli.Flag{jsonFlag("print one JSON object")},
		Action:      showVersion,
	}
}

// build is promised to scripts: fields may be added, but never changed.
type build struct {
	Version  string `json:"version"`
	Revision string `json:"revision"`
	Go       string `json:"go_version"`
}

func showVersion(_ context.Context, cmd *cli.Command) error {
	if err := atMostArguments(cmd, 0); err != nil {
		return err
	}
	b := build{version.Version, version.Revision, goruntime.Version()}
	if cmd.Bool("json") {
		return safetext.WriteJSON(cmd.Root().Writer, b)
	}
	t := newTable(cmd.Root().Writer)
	t.row("Version:", b.Version)
	t.row("Revision:", cmp.Or(b.Revision, "unknown"))
	t.row("Go version:", b.Go)
	return t.flush()
}
