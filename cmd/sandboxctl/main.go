// Sandboxctl is the operator's command for the sandbox shim. docs/sandboxctl.md describes it.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
)

// errReported fails a command that has already said why.
var errReported = errors.New("failed")

func main() {
	os.Exit(run(context.Background(), os.Args, os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	app := &cli.Command{
		Name:                  "sandboxctl",
		Usage:                 "inspect and operate the " + version.RuntimeName + " shim",
		Version:               version.Version,
		Writer:                stdout,
		ErrWriter:             stderr,
		EnableShellCompletion: true,
		ConfigureShellCompletionCommand: func(completion *cli.Command) {
			completion.Hidden = false
		},
		Flags: []cli.Flag{
			&cli.StringFlag{
				Name: "address", Aliases: []string{"a"}, Usage: "containerd's `SOCKET`",
				Value: defaultAddress(), Sources: cli.EnvVars("CONTAINERD_ADDRESS"), TakesFile: true,
			},
			&cli.StringFlag{
				Name: "namespace", Aliases: []string{"n"}, Usage: "containerd's `NAMESPACE`",
				Value: namespaces.Default, DefaultText: strings.Join(usualNamespaces, ", "), Sources: cli.EnvVars(namespaces.NamespaceEnvVar),
			},
			&cli.StringFlag{
				Name: "root", Usage: "containerd's root `DIR`, where the ledger is found",
				DefaultText: "ask containerd", TakesFile: true,
			},
		},
		Commands: []*cli.Command{exitsCommand(), waitCommand(), statusCommand(), metricsCommand(), upgradeCommand(), recoverCommand(), restoreHandlerCommand(), doctorCommand(), proxyCommand(), versionCommand()},
		Action: func(_ context.Context, cmd *cli.Command) error {
			if cmd.Args().Present() {
				return fmt.Errorf("unknown command %q; see 'sandboxctl --help'", cmd.Args().First())
			}
			return cli.ShowRootCommandHelp(cmd)
		},
		// The library would print errors unescaped, and exit by itself.
		ExitErrHandler: func(context.Context, *cli.Command, error) {},
		OnUsageError:   usageError,
	}
	for _, cmd := range app.Commands {
		// Without its own help command, a container may be named "help" or "h".
		cmd.OnUsageError, cmd.HideHelpCommand = usageError, true
	}
	err := app.Run(ctx, args)
	if err == nil {
		return 0
	}
	if !errors.Is(err, errReported) {
		warn(app, err)
	}
	return 1
}

func usageError(_ context.Context, cmd *cli.Command, err error, _ bool) error {
	return fmt.Errorf("%w; see '%s --help'", err, cmd.FullName())
}

func atMostArguments(cmd *cli.Command, n int) error {
	if cmd.NArg() > n {
		return fmt.Errorf("unexpected argument %q; see '%s --help'", cmd.Args().Get(n), cmd.FullName())
	}
	return nil
}

func jsonFlag(usage string) cli.Flag { return &cli.BoolFlag{Name: "json", Usage: usage} }

func warn(cmd *cli.Command, problem any) {
	fmt.Fprintln(cmd.Root().ErrWriter, "sandboxctl:", safetext.Printable(fmt.Sprint(problem)))
}
