//go:build vm

package vm

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCheckpointAndRestore(t *testing.T) {
	notShort(t)
	m := newMachine(t)
	m.sh(`
		probe image | ctr images import - >/dev/null
		ctr run --detach --null-io --runtime $RUNTIME --mount type=bind,src=$SHARED,dst=/shared,options=bind:rw \
			$IMAGE original /workload mark began await go mark finished exit 42
		await test -e $SHARED/began`)
	original := m.pid("original")

	m.sh(`ctr containers checkpoint --task --rw original localhost/checkpoint:1`)
	require.Equal(t, original, m.pid("original"), "a checkpoint leaves the task running")
	m.sh(`ctr tasks kill --signal KILL original`)
	require.Equal(t, "137", m.remove("original"))

	m.sh(`ctr containers restore --live --rw restored localhost/checkpoint:1`)
	restored := m.pid("restored")
	m.sh(`systemctl stop containerd; touch $SHARED/go; await ended %s; systemctl start containerd`, restored)
	assert.Equal(t, "x\nx", m.sh(`cat $SHARED/began $SHARED/finished`), "the process went on where it was, and did not begin again")
	assert.Equal(t, "42", m.remove("restored"))

	record := m.records()["restored"]
	requireExit(t, 42, record)
	assert.Equal(t, restored, fmt.Sprint(record.Pid))
	m.requireNoShims()
}
