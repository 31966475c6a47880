// Guest holds the two programs of the suites' images for which busybox has no stand-in.
// Its file name says which one it is.
package main

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
)

func main() {
	if filepath.Base(os.Args[0]) == "nonewprivs" { // installed setuid root
		fmt.Printf("Effective uid: %d\n", os.Geteuid())
		return
	}
	pause()
}

// pause reaps a pod's orphans until it is told to stop.
func pause() {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, syscall.SIGCHLD, syscall.SIGTERM, syscall.SIGINT)
	for <-signals == syscall.SIGCHLD {
		for {
			if pid, _ := syscall.Wait4(-1, nil, syscall.WNOHANG, nil); pid <= 0 {
				break
			}
		}
	}
}
