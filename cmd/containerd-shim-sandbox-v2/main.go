// Command containerd-shim-sandbox-v2 is the containerd shim for the runtime
// io.containerd.sandbox.v2.
package main

import (
	"os"

	"github.com/sandboxshim/sandboxshim/shim"
)

func main() { os.Exit(shim.Main(os.Args[1:])) }
