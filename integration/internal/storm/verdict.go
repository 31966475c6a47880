package storm

import (
	"cmp"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// A verdict counts what went wrong in a storm that is over.
type verdict struct {
	node    *kubenode.CRI
	daemon  *daemon
	tally   Tally
	records map[string][]ledger.Record
	// attempts has each container by its ID.
	attempts map[string]*attempt
	logs     []string
}

func (v *verdict) judgeJobs(jobs []*job) {
	v.records, v.attempts = map[string][]ledger.Record{}, map[string]*attempt{}
	v.logs = slices.Collect(strings.Lines(v.node.Logs()))
	if harness.Runtime() != harness.StockRuntime {
		listing, err := v.node.Ledger(ledger.Query{})
		v.node.Must(err)
		for _, r := range listing.Records {
			v.records[r.ID] = append(v.records[r.ID], r)
		}
	}
	for _, j := range jobs {
		runs := 0
		v.tally.containers += min(1, len(j.attempts))
		for _, a := range j.attempts {
			v.attempts[a.id] = a
			times, ran := stamps(v.node.SharedDir(), a.name)
			if ran {
				runs++
			}
			v.count(v.judge(a, times, ran), func() string { return v.story(a.id, &a.history) })
		}
		if runs > 1 {
			v.count([]kind{ranTwice}, func() string { return j.name })
		}
	}
}

// count fails the test if any of the kinds is a fault.
func (v *verdict) count(found []kind, story func() string) {
	for _, k := range found {
		v.tally.counts[k]++
	}
	if slices.ContainsFunc(found, kind.isFault) {
		v.node.T.Errorf("%q: %s", found, story())
	}
}

// failedUnseen reports whether a start error is one that a stopping containerd saves without a further call to the shim.
func failedUnseen(message string) bool {
	return strings.HasPrefix(message, "failed to create containerd task: ") && !strings.Contains(message, "failed to create shim task")
}

func (v *verdict) judge(a *attempt, stamps []time.Time, ran bool) []kind {
	found := v.refusalKinds(&a.history)
	add := func(k kind, condition bool) {
		if condition {
			found = append(found, k)
		}
	}
	add(cutCreateContainer, a.createCut)
	add(ranTwice, len(stamps) > 2)
	s := a.status
	startError := s.GetReason() == "StartError"
	switch {
	case s == nil:
	case startError && !ran && len(a.refusals) > 0: // The refusal has been counted.
	case startError && !ran && a.startCut && failedUnseen(s.Message):
		add(startErrorAfterCutStart, true)
	case s.State == cri.ContainerState_CONTAINER_CREATED:
		add(createdButRan, ran)
	case s.State == cri.ContainerState_CONTAINER_RUNNING:
		add(neverEnded, true)
	case s.State == cri.ContainerState_CONTAINER_UNKNOWN:
		add(unknownButRan, ran)
		add(unknownAfterCutCreate, !ran && a.createCut)
		add(unknownAndNeverRan, !ran && !a.createCut)
	case startError && ran:
		add(startErrorButRan, true)
	case s.ExitCode == 255:
		add(madeUp255, true)
	case !ran:
		add(failedButNeverRan, true)
	case s.ExitCode != a.job.code || len(stamps) < 2:
		add(wrongCode, true)
	default:
		add(oomBecameError, a.job.oom && s.Reason != oomReason)
		add(wrongCode, !a.job.oom && s.Reason == oomReason)
		add(lateOOMReason, a.lateReason)
		add(wrongTime, !v.isExitTime(a, stamps[1]))
		add(wrongStartTime, a.startCut && (s.StartedAt == 0 || v.stoppedBetween(stamps[0], time.Unix(0, s.StartedAt))))
		log, _ := os.ReadFile(a.log)
		for _, stream := range streams {
			lines := strings.Count(string(log), fmt.Sprintf(" %s F %s\n", stream, a.name))
			read, wasRead := a.read[stream]
			died := lines == 0 && wasRead && v.stoppedBetween(read, a.events[len(a.events)-1].at)
			add(lineDiedWithContainerd, died)
			add(lostLog, lines != 1 && !died)
		}
	}
	return found
}

// containerd's snapshotter renames a new directory before it commits its number. After a stop in between, the
// next snapshot finds the name taken and removes the directory, which by then may be that of the one after.
var brokenSnapshot = regexp.MustCompile(`failed to rename: .*(/snapshots/\d+): file exists|` +
	`(?:upperdir=\S*?(/snapshots/\d+)/fs,.*|containerd container: failed to mount \S*/tmpmounts/\S*: )no such file or directory`)

func (v *verdict) refusalKinds(h *history) (found []kind) {
	for _, err := range h.refusals {
		m := brokenSnapshot.FindStringSubmatch(err.Error())
		if m != nil && slices.ContainsFunc(v.logs, func(line string) bool { return strings.Contains(line, m[1]+m[2]+": file exists") }) {
			found = append(found, refusedSnapshot)
		} else {
			found = append(found, refusedCall)
		}
	}
	return found
}

// isExitTime reports whether CRI's time is after the container's last stamp, and before its process was seen to be gone.
// Within those bounds only the shim knows the moment, so CRI must agree with the ledger.
func (v *verdict) isExitTime(a *attempt, lastStamp time.Time) bool {
	finished, latest := time.Unix(0, a.status.FinishedAt), a.seen
	for _, s := range v.daemon.stops {
		// A stamp from before the outage shows that the container had started when its process was looked for.
		if s.gone.After(lastStamp) && s.over.Before(latest) && !s.someDying && !slices.Contains(s.alive, a.name) {
			latest = s.over
		}
	}
	if records := v.records[a.id]; harness.Runtime() != harness.StockRuntime && (len(records) != 1 || !records[0].ExitedAt.Equal(finished)) {
		return false
	}
	return !finished.Before(lastStamp) && !finished.After(latest)
}

func (v *verdict) stoppedBetween(from, to time.Time) bool {
	return slices.ContainsFunc(v.daemon.stops, func(s *stop) bool { return s.gone.After(from) && s.signalled.Before(to) })
}

func (v *verdict) judgePods(pods []*pod) {
	for _, p := range pods {
		found := slices.Concat(v.refusalKinds(&p.history), slices.Repeat([]kind{cutRunPodSandbox}, p.cut), slices.Repeat([]kind{lostPod}, p.lost))
		v.count(found, func() string { return v.story(cmp.Or(p.ids...), &p.history) })
	}
}

var (
	containerID = regexp.MustCompile(`[0-9a-f]{64}`)
	// CRI mounts this for a sandbox before it calls a shim.
	shmMount = regexp.MustCompile(`^mount (.*/` + criDir + `/sandboxes/([0-9a-f]{64})/shm)$`)
)

// judgeLeaks counts what is left now that CRI has removed every pod.
func (v *verdict) judgeLeaks(pods []*pod) {
	for _, leak := range v.node.TaskLeaks() {
		// The kubelet was never told this sandbox's ID.
		if m := shmMount.FindStringSubmatch(leak); m != nil && !slices.ContainsFunc(pods, func(p *pod) bool { return slices.Contains(p.ids, m[2]) }) {
			v.tally.counts[leakedShm]++
			v.node.Must(v.node.Do(func() error { return unix.Unmount(m[1], unix.MNT_DETACH) }))
		}
	}
	_ = v.node.AwaitNoLeaks(v.node.Ctx)
	leaks := v.node.Leaks()
	if harness.Runtime() != harness.StockRuntime {
		held, err := ledgerstore.New(v.node.LedgerDir()).Held()
		v.node.Must(err)
		for _, r := range held {
			leaks = append(leaks, "a hold on the ledger's record of "+r.ID)
		}
	}
	// One container can leave a dozen cgroups, so leaks are counted by container.
	byID := map[string][]string{}
	for _, leak := range leaks {
		id := containerID.FindString(leak)
		byID[id] = append(byID[id], leak)
	}
	for id, leaks := range byID {
		k := otherLeak
		if slices.ContainsFunc(leaks, func(leak string) bool { return strings.HasPrefix(leak, "bundle ") }) {
			k = leakedBundle
		}
		h := new(history)
		if a := v.attempts[id]; a != nil && id != "" {
			h = &a.history
		}
		v.count([]kind{k}, func() string { return strings.Join(leaks, "\n") + "\n" + v.story(id, h) })
	}
}
