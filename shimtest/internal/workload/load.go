package main

import (
	"os"
	"strings"
	"time"
)

// These steps are for tests that load a node:
//
//	chatter WIDTH RATE  write RATE lines of WIDTH bytes a second for ever, without making up for time spent blocked
//	await-usr1 NAME     mark NAME, and block until SIGUSR1; unlike await, it takes no CPU time meanwhile
func init() {
	steps["chatter"] = step{2, func(a []string) {
		const batchesPerSecond = 10
		batch := strings.Repeat(strings.Repeat("x", number(a[0])-1)+"\n", number(a[1])/batchesPerSecond)
		for range time.Tick(time.Second / batchesPerSecond) {
			must(os.Stdout.WriteString(batch))
		}
	}}
	steps["await-usr1"] = step{1, func(a []string) {
		received := make(chan struct{}, 1)
		onSignal("USR1", func() { received <- struct{}{} })
		mark(a[0])
		<-received
	}}
}
