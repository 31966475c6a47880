package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/cmd/sandboxctl/internal/proxy"
)

func proxyCommand() *cli.Command {
	return &cli.Command{
		Name:  "proxy",
		Usage: "serve containerd's API on a second socket, where waits outlast its restarts",
		Description: "Give the socket to ctr or another client as containerd's address, but not to\n" +
			"nerdctl, which would keep separate volumes, logs and names for it.\n" +
			"It admits the users whom containerd's socket admits.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "listen", Usage: "serve on `SOCKET`", DefaultText: "the one that systemd passes", TakesFile: true},
			&cli.DurationFlag{Name: "hold", Usage: "let a new call wait up to `DURATION` for containerd", Value: 2 * time.Minute, Validator: func(d time.Duration) error {
				if d <= 0 {
					return errors.New("the duration must be positive")
				}
				return nil
			}},
		},
		Action: runProxy,
	}
}

func runProxy(ctx context.Context, cmd *cli.Command) error {
	if err := atMostArguments(cmd, 0); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	listener, err := proxyListener(ctx, cmd)
	if err != nil {
		return err
	}
	return proxy.Serve(ctx, listener, proxy.Config{
		Address: address(cmd), Root: cmd.String("root"), Hold: cmd.Duration("hold"),
		Warn: func(err error) { warn(cmd, err) },
	})
}

func proxyListener(ctx context.Context, cmd *cli.Command) (*net.UnixListener, error) {
	if path := strings.TrimPrefix(cmd.String("listen"), "unix://"); path != "" {
		return proxy.Listen(ctx, path)
	}
	listener, err := proxy.Inherit()
	if err != nil {
		return nil, fmt.Errorf("proxy needs --listen SOCKET, or a socket unit: %w", err)
	}
	return listener, nil
}
