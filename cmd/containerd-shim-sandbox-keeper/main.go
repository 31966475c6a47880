// The keeper has one processor. Following its cgroup's CPU limit would only hold files open, and take a goroutine.
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0

// Command containerd-shim-sandbox-keeper holds one pod's processes, streams and
// connections. containerd-shim-sandbox-v2 starts it.
package main

import (
	"os"

	"github.com/sandboxshim/sandboxshim/shim/keeper"
)

func main() { os.Exit(keeper.Main(os.Args[1:])) }
