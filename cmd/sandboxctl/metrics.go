package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os/signal"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/common/expfmt"
	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// concurrentScrapes bounds the requests that can pile up behind a disk that hangs.
const concurrentScrapes = 8

func metricsCommand() *cli.Command {
	return &cli.Command{
		Name:  "metrics",
		Usage: "print the node's metrics for Prometheus, or serve them",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "listen", Usage: "serve /metrics over HTTP on `ADDR`, such as 127.0.0.1:9464"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if err := atMostArguments(cmd, 0); err != nil {
				return err
			}
			node, registry := &collector{ctx: ctx, cmd: cmd}, prometheus.NewRegistry()
			registry.MustRegister(node)
			if cmd.IsSet("listen") {
				return serveMetrics(ctx, cmd, registry)
			}
			if err := printMetrics(cmd, registry); err != nil || node.problem == "" {
				return err
			}
			return errReported
		},
	}
}

func printMetrics(cmd *cli.Command, registry prometheus.Gatherer) error {
	families, err := registry.Gather()
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(cmd.Root().Writer, family); err != nil {
			return err
		}
	}
	return err
}

func serveMetrics(ctx context.Context, cmd *cli.Command, registry prometheus.Gatherer) error {
	if cmd.String("listen") == "" {
		return errors.New("--listen needs an address, such as 127.0.0.1:9464")
	}
	ctx, stop := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGTERM)
	defer stop()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", cmd.String("listen"))
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: concurrentScrapes}))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: discovery.AnswerTimeout, IdleTimeout: 12 * discovery.AnswerTimeout}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	warn(cmd, fmt.Sprintf("serving http://%s/metrics", listener.Addr()))
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
