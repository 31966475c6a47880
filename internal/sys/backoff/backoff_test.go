package backoff

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPausesDoubleUpToTheLimitUntilReset(t *testing.T) {
	pauses := New(3, 20)
	for _, want := range []time.Duration{3, 6, 12, 20, 20} {
		assert.Equal(t, want, pauses.Next())
	}
	pauses.Reset()
	assert.Equal(t, time.Duration(3), pauses.Next())
}
