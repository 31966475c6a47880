// Sandbox-agent is the program of the Helm chart's unprivileged pods. It prints a line of JSON for each run
// that ends on its node, and records an Event on the pod for each failure. docs/kubernetes.md describes both.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/client-go/rest"

	"github.com/sandboxshim/sandboxshim/internal/exitfeed"
	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
)

func main() {
	log.SetFlags(0)
	withEvents := flag.Bool("events", true, "record an Event on the pod for each failure")
	flag.Parse()
	stopped, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)

	out := &podLog{out: os.Stdout, messages: os.Stderr}
	log.SetOutput(out)
	follower := exitfeed.Follower{Visit: out.add, CaughtUp: func() {}}
	if *withEvents {
		config, err := rest.InClusterConfig()
		if err != nil {
			log.Fatal(err)
		}
		events, err := newRecorder(config)
		if err != nil {
			log.Fatal(err)
		}
		follower.Visit = func(line exitline.Line, text []byte) {
			events.add(line)
			out.add(line, text)
		}
		follower.CaughtUp = func() { events.start(stopped) }
	}
	// Nothing is finished at a stop, since the next agent begins with the whole ledger.
	go follower.Follow(stopped, exitfeed.Socket)
	<-stopped.Done()
}
