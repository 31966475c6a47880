package state

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/ledger"
)

func TestSignalsExplainTheEnd(t *testing.T) {
	type sent = []unix.Signal
	for name, c := range map[string]struct {
		sent sent
		died unix.Signal
		want ledger.Stop
	}{
		"an exit after SIGTERM":       {sent{unix.SIGTERM}, 0, ledger.StopRequested},
		"an exit after a reload":      {sent{unix.SIGHUP}, 0, ledger.StopNone},
		"death by the signal sent":    {sent{unix.SIGHUP}, unix.SIGHUP, ledger.StopRequested},
		"a crash while stopping":      {sent{unix.SIGTERM}, unix.SIGSEGV, ledger.StopNone},
		"another's SIGKILL":           {sent{unix.SIGTERM}, unix.SIGKILL, ledger.StopNone},
		"SIGKILL":                     {sent{unix.SIGKILL}, unix.SIGKILL, ledger.StopKilled},
		"SIGKILL after SIGQUIT":       {sent{unix.SIGQUIT, unix.SIGKILL}, unix.SIGKILL, ledger.StopEscalated},
		"an exit just before SIGKILL": {sent{unix.SIGTERM, unix.SIGKILL}, 0, ledger.StopRequested},
		"numbers that are no signals": {sent{0, 65, 1 << 30}, 0, ledger.StopNone},
	} {
		signals := Signals{Complete: true}
		for _, signal := range c.sent {
			signals.Add(signal)
		}
		stop, _ := signals.explain(c.died)
		assert.Equal(t, c.want, stop, name)
	}
	stop, _ := Signals{}.explain(unix.SIGTERM)
	assert.Empty(t, stop, "an earlier version may have sent the signal")
}
