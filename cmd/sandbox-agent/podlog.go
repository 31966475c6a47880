package main

import (
	"io"
	"log"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
)

const (
	// rotationSize is the kubelet's default containerLogMaxSize.
	rotationSize = 10 << 20
	// rotationDelay is twice its default containerLogMonitorInterval.
	rotationDelay = 20 * time.Second
	// linePrefix is a little less than CRI adds to a line, so that the count never runs ahead of the file's size.
	linePrefix = 39
	// repeatSize bounds the failures that are printed again.
	repeatSize = 1 << 20
)

// A podLog prints lines. "kubectl logs" shows nothing from before the kubelet last rotated the log, and a
// large ledger fills one at each start. So once that should have happened, it prints the latest failures again.
type podLog struct {
	// out and messages are stdout and stderr, which fill the same file.
	out, messages io.Writer

	mu           sync.Mutex
	written      int
	failures     [][]byte
	failuresSize int
}

func (l *podLog) add(line exitline.Line, text []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if line.Failed {
		l.failures = append(l.failures, text)
		for l.failuresSize += len(text); l.failuresSize > repeatSize; l.failures = l.failures[1:] {
			l.failuresSize -= len(l.failures[0])
		}
	}
	l.print(l.out, text)
}

// Write prints a message of package log.
func (l *podLog) Write(message []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.print(l.messages, message)
	return len(message), nil
}

// print ends the program if it fails, so that the next one prints what was lost.
func (l *podLog) print(to io.Writer, text []byte) {
	if _, err := to.Write(text); err != nil {
		log.New(l.messages, "", 0).Fatal(err) // The standard logger would wait for l.mu.
	}
	if l.written += linePrefix + len(text); l.written > rotationSize {
		// All output waits, since a line that came now could be in either file, and the count would be wrong from then on.
		time.Sleep(rotationDelay)
		l.written = 0
		for _, failure := range l.failures {
			l.print(l.out, failure)
		}
	}
}
