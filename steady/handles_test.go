package steady

import (
	"strconv"
	"testing"
)

func TestHandlesAreBoundedAndKeepTheRecent(t *testing.T) {
	var hs handles
	const total = 5*handlesKept + 1
	for i := 1; i <= total; i++ {
		hs.saw(name{containerID: strconv.Itoa(i)}, uint32(i))
	}
	if held := len(hs.recent) + len(hs.older); held > 2*handlesKept {
		t.Errorf("%d handles are held", held)
	}
	const oldestKept = total - handlesKept + 1
	if pid := hs.find(name{containerID: strconv.Itoa(oldestKept)}).pid.Load(); pid != oldestKept {
		t.Errorf("a recent handle has the pid %d", pid)
	}
}
