package main

import (
	"errors"
	"io"
	"os"
	"os/signal"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// These steps are for tests that go through command-line clients:
//
//	follow NAME      for ever: await NAME, remove the file, and run the steps that it held
//	probe PATH NAME  try to write to PATH, and append the line "writable" or "read-only" to the shared file NAME
//	log PATH         be a logging binary, which appends to PATH.stdout and PATH.stderr
//	slow-log PATH    the same, at no more than 400 KB a second
func init() {
	steps["follow"] = step{1, func(a []string) { follow(a[0]) }}
	steps["probe"] = step{2, func(a []string) { probe(a[0], a[1]) }}
	steps["log"] = step{1, func(a []string) { serveLog(a[0], 0) }}
	steps["slow-log"] = step{1, func(a []string) { serveLog(a[0], 10*time.Millisecond) }}
}

func follow(name string) {
	for {
		await(name)
		script := must(os.ReadFile(shared(name)))
		check(os.Remove(shared(name)))
		run(strings.Fields(string(script)))
	}
}

func probe(path, name string) {
	verdict := "writable"
	if err := os.WriteFile(path, nil, 0o666); errors.Is(err, unix.EROFS) {
		verdict = "read-only"
	} else {
		check(err)
	}
	appendLine(name, verdict)
}

// serveLog reads to the end of its input even after SIGTERM, so whatever the log lacks, it was never given.
func serveLog(path string, pause time.Duration) {
	const stdout, stderr, ready = 3, 4, 5
	signal.Ignore(unix.SIGTERM)
	var copying sync.WaitGroup
	for fd, suffix := range map[uintptr]string{stdout: ".stdout", stderr: ".stderr"} {
		from := os.NewFile(fd, suffix)
		to := must(os.OpenFile(path+suffix, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644))
		copying.Go(func() {
			for ; ; time.Sleep(pause) {
				if _, err := io.CopyN(to, from, 4096); err != nil {
					return
				}
			}
		})
	}
	check(unix.Close(ready))
	copying.Wait()
}
