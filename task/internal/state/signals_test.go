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
		stop, _ := signals.explain(c.died, 0)
		assert.Equal(t, c.want, stop, name)
	}
	stop, _ := Signals{}.explain(unix.SIGTERM, 143)
	assert.Empty(t, stop, "an earlier version may have sent the signal")
}

func TestOnlyAStopSignalIsARequest(t *testing.T) {
	type sent = []unix.Signal
	const term, quit, kill, winch = unix.SIGTERM, unix.SIGQUIT, unix.SIGKILL, unix.SIGWINCH
	for name, c := range map[string]struct {
		stop unix.Signal
		sent sent
		died unix.Signal
		code uint32
		want ledger.Stop
	}{
		"its own stop signal is ignored":   {winch, sent{winch, kill}, kill, 137, ledger.StopEscalated},
		"its own stop signal is obeyed":    {winch, sent{winch}, 0, 0, ledger.StopRequested},
		"a kill after a resize":            {term, sent{winch, kill}, kill, 137, ledger.StopKilled},
		"its stop signal is SIGKILL":       {kill, sent{kill}, kill, 137, ledger.StopKilled},
		"an error after a thread dump":     {term, sent{quit}, 0, 1, ledger.StopNone},
		"a success after a thread dump":    {term, sent{quit}, 0, 0, ledger.StopNone},
		"a kill after a thread dump":       {term, sent{quit, kill}, kill, 137, ledger.StopKilled},
		"SIGQUIT is its stop signal":       {quit, sent{quit}, 0, 0, ledger.StopRequested},
		"an error after Ctrl-C":            {term, sent{unix.SIGINT}, 0, 1, ledger.StopNone},
		"a wrapper's child died of Ctrl-C": {term, sent{unix.SIGINT}, 0, 130, ledger.StopRequested},
	} {
		signals := Signals{Complete: true, Stop: c.stop}
		for _, signal := range c.sent {
			signals.Add(signal)
		}
		stop, _ := signals.explain(c.died, c.code)
		assert.Equal(t, c.want, stop, name)
	}
}
