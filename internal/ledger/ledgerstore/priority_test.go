package ledgerstore

import (
	"io"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyTheFlushGoesAheadOfTheQueue(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before := ioPriority()
	var during uintptr
	assert.Equal(t, io.EOF, aheadOfQueue(func() error {
		during = ioPriority()
		return io.EOF
	}))
	assert.EqualValues(t, ioprioRealTime, during, "this test needs root")
	assert.Equal(t, before, ioPriority())
}
