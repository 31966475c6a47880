//go:build vm

package vm

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// systemd stops containerd, unmounts its root if it can, and only then sends the last SIGTERM.
// The ledger gets the exits that follow, and no client is told that a job which was cut short has succeeded.
func TestShutdownWithContainerdsRootOnItsOwnMount(t *testing.T) {
	notShort(t)
	m := parallelMachine(t)
	m.sh(`systemctl stop containerd; mv /var/lib/containerd /srv/root
		cd /etc/systemd/system; mkdir -p containerd.service.d
		printf '[Unit]\nRequiresMountsFor=/var/lib/containerd\n' >containerd.service.d/root.conf
		printf '[Mount]\nWhat=/srv/root\nWhere=/var/lib/containerd\nOptions=bind\n' >var-lib-containerd.mount
		systemctl daemon-reload; systemctl start containerd
		launch finished 'exit 0'; sandboxctl wait finished
		launch service 'trap TERM 8 mark service pause'
		launch cut 'trap TERM 0 mark cut pause'
		# systemd stops this one as a unit, after containerd and long before its keeper gets a signal.
		launch scoped 'trap TERM 0 mark scoped pause' --cgroup system.slice:test:scoped \
			--annotation org.systemd.property.DefaultDependencies=true --annotation "org.systemd.property.Before=['containerd.service']"
		for id in service cut scoped; do await test -e $SHARED/$id; done
		dmesg --console-level debug`)
	require.NoError(t, m.start(`systemctl reboot`, patience))
	require.NoError(t, m.AwaitPowerOff(patience))
	console := m.Console()
	assert.Regexp(t, `(?s)Failed unmounting .*/var/lib/containerd.*Sending SIGTERM to remaining processes`, console)
	assert.NotContains(t, console, "Sending SIGKILL to PID")

	m.boot()
	assert.Empty(t, m.sh(`mountpoint -q /var/lib/containerd; mkdir /mnt/under; mount --bind /var/lib /mnt/under; ls -A /mnt/under/containerd`), "these are under the mount point")
	records := m.records()
	told := map[string]string{}
	for id := range records {
		told[id] = m.remove(id)
	}
	assert.Equal(t, map[string]string{"finished": "0", "service": "8", "cut": "255", "scoped": "255"}, told)
	for _, id := range []string{"cut", "scoped"} {
		assert.Equal(t, ledger.SourceShutdown, records[id].Source, id)
		assert.Equal(t, new(uint32), records[id].ExitCode, id)
	}
	requireExit(t, 8, records["service"])
}
