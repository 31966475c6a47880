//go:build vm

package vm

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestProxyUnits(t *testing.T) {
	m := newMachine(t)
	require.Equal(t, "disabled", m.sh(`systemctl is-enabled sandbox-proxy.socket || true`))
	const proxy = `systemctl show --value -p MainPID sandbox-proxy.service`
	m.sh(`
		systemctl start sandbox-proxy.socket
		# It takes containerd's permissions before any client has connected.
		same() { [ "$(stat -c %%a:%%u:%%g /run/containerd/proxy.sock)" = "$(stat -c %%a:%%u:%%g /run/containerd/containerd.sock)" ]; }
		await same`)
	first := m.sh(proxy)

	assert.Equal(t, "42", m.sh(`
		ctr --address /run/containerd/proxy.sock run --rm --null-io --runtime "$RUNTIME" \
			--mount "type=bind,src=$SHARED,dst=/shared,options=bind:rw" \
			--rootfs /usr/local/share/rootfs job /workload mark ready await go exit 42 &
		await test -e $SHARED/ready
		running() { ctr tasks list | grep -q RUNNING; }
		await running
		await running
		systemctl stop containerd; touch $SHARED/go; systemctl start containerd
		wait $! || echo $?`))
	require.Equal(t, first, m.sh(proxy))

	m.sh(`kill -KILL %s; await gone /proc/%[1]s; ctr --address /run/containerd/proxy.sock version`, first)
	m.sh(`systemctl stop sandbox-proxy.socket sandbox-proxy.service; gone /run/containerd/proxy.sock`)
	m.requireNoShims()
}
