package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// Measuring the node takes root, so the privileged container does that, for the pod alone.
// The container that listens on the network has no rights, and passes on nothing that it is sent.

// privateAddress is on the pod's loopback. With hostNetwork, it leaves 127.0.0.1 to others.
func privateAddress(port uint16) string { return fmt.Sprint("127.0.0.2:", port) }

func measureNode(ctx context.Context, port uint16) (exitCode int) {
	return runOnNode(ctx, nodeFiles, "sandboxctl", "metrics", "--listen", privateAddress(port))
}

func forwardCommand() *cli.Command {
	return &cli.Command{
		Name: "forward", Usage: "serve the metrics of the pod's other container", Action: forward,
		Flags: []cli.Flag{&cli.StringFlag{Name: "ip", Usage: "the pod's `ADDRESS`", Required: true}},
	}
}

func forward(ctx context.Context, cmd *cli.Command) error {
	port := cmd.Uint16("metrics-port")
	source := &url.URL{Scheme: "http", Host: privateAddress(port), Path: "/metrics"}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", &httputil.ReverseProxy{
		Transport: new(http.Transport), // The default one heeds HTTP_PROXY.
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out = (&http.Request{Method: http.MethodGet, URL: source, Header: http.Header{}}).WithContext(r.In.Context())
		},
	})
	server := &http.Server{
		Addr: net.JoinHostPort(cmd.String("ip"), fmt.Sprint(port)), Handler: mux,
		ReadHeaderTimeout: discovery.AnswerTimeout, IdleTimeout: 12 * discovery.AnswerTimeout,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
