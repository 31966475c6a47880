// Package crashlog tells each server what its predecessors were doing when they crashed.
//
// The log is one small file. Its first slotSize bytes name the piece of replayed
// work that is running, or are blank. JSON follows, with the crashes that are
// held against each name. The file is only a hint, so no error of it is reported:
// without it, a server remembers what happens in its own life.
package crashlog

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

const (
	slotSize = 128
	// freeRestarts is the number of short-lived servers in a row that start without a pause.
	freeRestarts = 4
)

// Log is a server's crash log. The zero value keeps it in memory.
type Log struct {
	file *os.File
	// running admits one piece of replayed work at a time, so that a crash has one suspect.
	running sync.Mutex

	mu      sync.Mutex
	history struct {
		ServingSince uptime.Instant `json:"ServingSinceUptime"`
		ShortLives   int
		Restarts     int
		Suspects     map[string]suspect
	}
}

type suspect struct {
	Crashes int
	Last    uptime.Instant `json:"LastUptime"`
}

// now is a variable, so that tests need not wait.
var now = uptime.Now

// within reports whether an instant is at most d ago. One that is further ahead
// than a server's pause is of an earlier boot, which a log on a disk outlasts.
func within(d time.Duration, at uptime.Instant) bool {
	age := now().Sub(at)
	return at != 0 && -timeouts.CrashLoop().Longest() <= age && age <= d
}

// Open reads the log at path, and blames the work that was running when the last
// server ended. It also returns how long this server should pause before it serves.
func Open(path string) (l *Log, pause time.Duration) {
	l = new(Log)
	l.file, _ = os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	content, _ := io.ReadAll(l.file)
	slot := content[:min(len(content), slotSize)]

	h := &l.history
	if json.NewDecoder(bytes.NewReader(content[len(slot):])).Decode(h) == nil {
		h.Restarts++
	}
	if h.ShortLives++; !within(timeouts.ShortLife, h.ServingSince) {
		h.ShortLives = 0
	}
	pauses := timeouts.CrashLoop()
	for range h.ShortLives - freeRestarts {
		pause = pauses.Next()
	}
	h.ServingSince = now().Add(pause)
	l.save()
	l.mark("")
	if name := string(bytes.Trim(slot, " \x00")); name != "" {
		l.SetCrashes(name, l.Crashes(name)+1)
	}
	return l, pause
}

// Crashes returns the number of crashes that are held against a piece of work.
func (l *Log) Crashes(name string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.history.Suspects[name].Crashes
}

// SetCrashes sets that number.
func (l *Log) SetCrashes(name string, crashes int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.history.Suspects == nil {
		l.history.Suspects = map[string]suspect{}
	}
	l.history.Suspects[name] = suspect{crashes, now()}
	l.save()
}

// Watch calls run, which must not wait for anything. If the process dies
// meanwhile, the next server holds that against name.
func (l *Log) Watch(name string, run func()) {
	l.running.Lock()
	defer l.running.Unlock()
	l.mark(name)
	defer l.mark("")
	run()
}

func (l *Log) mark(name string) {
	_, _ = l.file.WriteAt(fmt.Appendf(nil, "%-*.*s", slotSize, slotSize, name), 0)
}

// save forgets old crashes and writes the rest. It may leave the end of a longer
// history behind, which Open does not read.
func (l *Log) save() {
	maps.DeleteFunc(l.history.Suspects, func(_ string, s suspect) bool { return !within(timeouts.CrashMemory, s.Last) })
	content, _ := json.Marshal(l.history)
	_, _ = l.file.WriteAt(content, slotSize)
}
