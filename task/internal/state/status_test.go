package state

import (
	"maps"
	"slices"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

var allEvents = []Event{Start, Pause, Resume, Delete, Exec, StartExec, Update, Checkpoint, Succeed, Fail, Abort, Exit}

func TestAnyHistoryKeepsThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := Process{Status: Creating}
		var created, started, exited bool
		for range 200 {
			event, before := rapid.SampledFrom(allEvents).Draw(t, "event"), p.Status
			if err := p.Apply(event); err != nil {
				require.Equal(t, before, p.Status, "a refusal changes nothing")
				require.Equal(t, before == Deleted, errdefs.IsNotFound(err))
				require.Equal(t, before != Deleted, errdefs.IsFailedPrecondition(err))
				continue
			}
			require.NotEqual(t, Deleted, before, "nothing follows deletion")
			require.True(t, !exited || event == Succeed || event == Delete || event == Exec && before == Settling, "only its announcement and deletion follow an exit")
			require.Equal(t, event == Exit, p.Status == Settling && before != Settling)
			require.True(t, exited || p.Status != Flushing && p.Status != Stopped, "only an exit stops a process")
			require.False(t, p.Status == Deleted && started && !exited, "a live process is never deleted")
			require.False(t, event == Exit && (!created || before == Starting), "an exit follows its announcement")
			require.False(t, event == Start && started, "a process starts once")
			created = created || p.Status == Created
			started = started || p.Status == Running
			exited = exited || event == Exit

			// A crash may come at any point.
			restored, err := Decode[Process](Encode(&p))
			require.NoError(t, err)
			require.Equal(t, p.Status.Ended(), restored.Status.Ended())
			require.Equal(t, p.Status.Visible(), restored.Status.Visible())
			if _, renamed := storedAs[p.Status]; !renamed {
				require.Equal(t, p, *restored)
			}
		}
	})
}

func TestEveryStatusLeadsToDeletion(t *testing.T) {
	for start := range transitions {
		reached := map[Status]bool{start: true}
		for range transitions {
			for _, s := range slices.Collect(maps.Keys(reached)) {
				for _, next := range transitions[s] {
					require.Contains(t, transitions, next)
					reached[next] = true
				}
			}
		}
		assert.True(t, reached[Deleted], "from %s", start)
		assert.Equal(t, Deleted, transitions[start][Discard], "from %s", start)
	}
}

func TestRefusalsThatCallersMatchAsText(t *testing.T) {
	for event, text := range map[Event]string{
		Exec: "cannot exec in a stopped state", Pause: "cannot pause a stopped container", Start: "cannot start a stopped process",
	} {
		for _, status := range []Status{Flushing, Stopped} {
			assert.ErrorContains(t, status.Allows(event), text)
		}
	}
}
