//go:build vm

package vm

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// installer runs it as the chart does: in a privileged container of the stock shim, in the pid namespace of the host.
func (m *machine) installer(command string) (code, log string) {
	m.t.Helper()
	m.sh(`rm -f /run/installer.log
		ctr run --detach --runtime %s --log-uri file:///run/installer.log --privileged --with-ns pid:/proc/1/ns/pid \
			--rootfs /opt/image installer /release/bin/sandbox-installer %s
		while pgrep -f '^/release/bin/sandbox-installer' >/dev/null; do sleep 2; done`, harness.StockRuntime, command)
	return m.remove("installer"), m.sh(`cat /run/installer.log`)
}

func TestInstallerUnderSystemd(t *testing.T) {
	notShort(t)
	m := parallelMachine(t)
	// The guest's own installation becomes the image.
	m.sh(`release=/opt/image/release; mkdir -p $release/bin $release/lib/systemd/system /run/systemd/system/containerd.service.d
		cd /usr/local
		mv bin/containerd-shim-sandbox-* bin/sandbox* $release/bin
		mv lib/systemd/system/sandbox-* lib/systemd/system/containerd.service.d $release/lib/systemd/system
		rm -r /etc/systemd/system/sandbox-recover.service.d`)
	// The trial pod needs the image that CRI takes for pause containers.
	m.sh(`probe image | ctr -n k8s.io images import - >/dev/null
		ctr -n k8s.io images tag "$IMAGE" "$(containerd config default | sed -n "s/^ *sandbox = '\(.*\)'$/\1/p")"`)
	override := func(line string) {
		m.sh(`printf '[Service]\n%%s\n' '%s' >/run/systemd/system/containerd.service.d/test.conf; systemctl daemon-reload`, line)
	}
	const files = `find /etc/containerd /etc/systemd/system /usr/local/bin ! -type d 2>/dev/null | sort`
	original := m.sh(files)

	override("KillMode=control-group")
	code, log := m.installer("install")
	require.Equal(t, "1", code, log)
	assert.Contains(t, log, "containerd.service has KillMode=control-group")
	assert.Equal(t, original, m.sh(files))

	override(`ExecStartPre=sh -c "! grep -qs sandbox /etc/containerd/config.toml"`)
	code, log = m.installer("install")
	require.Equal(t, "3", code, log)
	assert.Contains(t, log, "it runs with the old one again")
	m.sh(`gone /etc/containerd/config.toml`)

	override("")
	// The installer's own command line stays, with the time that emulation needs.
	m.sh(`cd /etc/systemd/system/sandbox-recover.service.d
		{ sed 's/ recover$/& --timeout 3m/' 10-installer.conf; echo TimeoutStartSec=4min; } >emulation.conf
		systemctl daemon-reload`)
	code, log = m.installer("install")
	require.Equal(t, "0", code, log)
	assert.Contains(t, log, "sandbox-recover.service runs before containerd.service")

	// Another tool writes the configuration anew, as at each boot of an EKS node.
	m.sh(`printf 'version = 3\n' >/etc/containerd/config.toml; systemctl restart containerd`)
	code, log = m.installer("install")
	require.Equal(t, "0", code, log)
	assert.NotRegexp(t, "writing|restarting|daemon-reload", log)

	// Only recover can give containerd this exit.
	m.sh(`launch job 'await go exit 42'`)
	m.sh(`pid=%s; keeper=$(ps -o ppid= -p $pid)
		systemctl stop containerd; touch $SHARED/go; await gone /proc/$pid
		kill -KILL $keeper; await ended $keeper
		systemctl start containerd`, m.pid("job"))
	code, log = m.installer("remove")
	require.Equal(t, "5", code, log)
	assert.Contains(t, log, "the tasks that remain: container test/job")
	assert.Equal(t, "42", m.remove("job"))

	m.sh(`rm /etc/systemd/system/sandbox-recover.service.d/emulation.conf`)
	code, log = m.installer("remove")
	require.Equal(t, "0", code, log)
	assert.Equal(t, "version = 3", m.sh(`cat /etc/containerd/config.toml; rm /etc/containerd/config.toml`))
	assert.Equal(t, original, m.sh(files))
	m.requireNoShims()
}
