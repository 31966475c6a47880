package main

import (
	"flag"

	containerd "github.com/containerd/containerd/v2/client"

	"github.com/sandboxshim/sandboxshim/steady"
)

func init() {
	useSteady := flag.Bool("steady", false, "use package steady")
	ignoreCancel := flag.Bool("ignore-cancel", false, "use package steady with IgnoreCancel")
	clientOptions = func() []containerd.Opt {
		switch {
		case *ignoreCancel:
			return []containerd.Opt{containerd.WithDialOpts(steady.DialOptions(steady.IgnoreCancel()))}
		case *useSteady:
			return []containerd.Opt{containerd.WithDialOpts(steady.DialOptions())}
		default:
			return nil
		}
	}
}
