// Collector is the floor of a keeper's memory: a Go program that does nothing but collect
// garbage as often as its argument says. It then closes stdout, and waits for the end of stdin.
package main

import (
	"os"
	"runtime/debug"
	"strconv"
)

func main() {
	collections, err := strconv.Atoi(os.Args[1])
	if err != nil {
		panic(err)
	}
	for range collections {
		debug.FreeOSMemory()
	}
	_ = os.Stdout.Close()
	_, _ = os.Stdin.Read(make([]byte, 1))
}
