package storm

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

func clock(t time.Time) string {
	if t.UnixNano() == 0 {
		return "never"
	}
	return t.Local().Format("15:04:05.000000")
}

var logTime = regexp.MustCompile(`^time="([^"]+)" `)

// story tells all that is known of a container or a sandbox: one timeline of the kubelet's calls, the
// container's own stamps, the logs and the stops, and then what CRI and the ledger have saved.
func (v *verdict) story(id string, h *history) string {
	events := slices.Clone(h.events)
	var out strings.Builder
	fmt.Fprintln(&out, id)
	if id != "" {
		events = append(events, v.logged(id)...)
		if a := v.attempts[id]; a != nil {
			log, _ := os.ReadFile(a.log)
			fmt.Fprintf(&out, "plan: %s lasts %v, code %d\nCRI's status file: %s\nits log: %q\n", a.name, a.job.lasts, a.job.code, a.statusFile, log)
			times, _ := stamps(v.node.SharedDir(), a.name)
			for _, at := range times {
				events = append(events, event{at, "THE CONTAINER stamps"})
			}
			for stream, at := range a.read {
				events = append(events, event{at, "containerd reads " + stream})
			}
		}
		records, _ := json.Marshal(v.records[id])
		fmt.Fprintf(&out, "ledger: %s\n", records)
	}
	byTime := func(a, b event) int { return a.at.Compare(b.at) }
	if len(events) > 0 {
		first, last := slices.MinFunc(events, byTime).at, slices.MaxFunc(events, byTime).at
		for _, s := range v.daemon.stops {
			if s.over.After(first) && s.signalled.Before(last) {
				events = append(events,
					event{s.signalled, strings.TrimSpace(fmt.Sprint("=== ", unix.SignalName(s.signal), " ", s.after))},
					event{s.gone, "=== containerd is gone"},
					event{s.over, "=== containerd starts; recover said: " + s.recoverSaid})
			}
		}
	}
	slices.SortStableFunc(events, byTime)
	for _, e := range events {
		fmt.Fprintln(&out, clock(e.at), e.text)
	}
	return out.String()
}

// logged returns what containerd and the shim have logged about an ID.
func (v *verdict) logged(id string) (events []event) {
	var at time.Time
	for _, line := range v.logs {
		if strings.Contains(line, id) {
			if m := logTime.FindStringSubmatch(line); m != nil {
				at, _ = time.Parse(time.RFC3339Nano, m[1])
				line = line[len(m[0]):]
			}
			events = append(events, event{at, "  " + strings.ReplaceAll(strings.TrimSpace(line), id, "ID")})
		}
	}
	return events
}
