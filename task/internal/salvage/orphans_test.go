package salvage

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

func TestWorkDirectoryIsMatchedWithTheRunThatFollowedIt(t *testing.T) {
	const ms, none = time.Millisecond, time.Duration(-1)
	made := time.Unix(1_700_000_000, 0)
	for name, c := range map[string]struct {
		created []time.Duration
		want    time.Duration
	}{
		"the last of several":            {[]time.Duration{-time.Hour, 20 * ms, -50 * ms}, 20 * ms},
		"another shim's":                 {[]time.Duration{-50 * ms}, none},
		"another shim's, clock far back": {[]time.Duration{time.Hour}, none},
		"the clock was set back":         {[]time.Duration{time.Minute, 20 * ms, 2 * time.Minute}, 20 * ms},
		"two in one whole second":        {[]time.Duration{100 * ms, 700 * ms, 400 * ms}, 700 * ms},
	} {
		got := none
		var best *ledgerfile.Record
		for _, delay := range c.created {
			if r := (&ledgerfile.Record{CreatedAt: made.Add(delay)}); followsSooner(made, r, best) {
				best, got = r, delay
			}
		}
		assert.Equal(t, c.want, got, name)
	}
}
