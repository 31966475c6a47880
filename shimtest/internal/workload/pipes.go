package main

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// These steps do unusual things to the standard streams:
//
//	splice FD    block for ever in a splice from a quiet socket to that descriptor, which holds the pipe's lock
//	close-stdin  close stdin
func init() {
	steps["splice"] = step{1, func(a []string) { spliceForEver(number(a[0])) }}
	steps["close-stdin"] = step{0, func([]string) { check(os.Stdin.Close()) }}
}

func spliceForEver(pipe int) {
	quiet := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0))
	for {
		if _, err := unix.Splice(quiet[0], nil, pipe, nil, 1, 0); !errors.Is(err, unix.EINTR) {
			check(err)
		}
	}
}
