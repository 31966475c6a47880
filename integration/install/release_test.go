//go:build install

package install

import (
	"debug/elf"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

const (
	packageName = "containerd-shim-sandbox"
	oldVersion  = "1.0.0"
	// That of a later commit.
	newVersion = "1.0.1-dev.20260101000000.0.g0123456789ab"
)

// A release is a directory that "make dist" filled.
type release string

func makeDist(t *testing.T, source, version string, variables ...string) release {
	t.Helper()
	dir := t.TempDir()
	run(t, source, "make", append(variables, "dist", "DIST="+dir, "DIST_ARCHES="+runtime.GOARCH,
		"VERSION="+version, "REVISION=0123abc", "SOURCE_DATE_EPOCH=1700000000", fmt.Sprint("DIST_TRIMPATH=", !testing.Short()),
		"TOOLS="+harness.ToolsDir(), "--assume-old="+filepath.Join(harness.ToolsDir(), "nfpm"))...)
	return release(dir)
}

func (r release) file(t *testing.T, suffix string) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(string(r), "*"+suffix))
	require.NoError(t, err)
	require.Len(t, paths, 1)
	return paths[0]
}

func TestRelease(t *testing.T) {
	older, newer := makeDist(t, checkout(t), oldVersion), makeDist(t, checkout(t), newVersion)

	for _, manager := range []packageManager{
		{".deb", []string{"dpkg", "--refuse-downgrade", "--install"}, []string{"dpkg", "--purge"}},
		// The packages that hold the machine's /bin/sh need not be rpm's.
		{".rpm", []string{"rpm", "--nodeps", "--upgrade"}, []string{"rpm", "--erase"}},
	} {
		t.Run(manager.suffix[1:], func(t *testing.T) {
			t.Parallel()
			testPackage(t, manager, older, newer)
		})
	}
	t.Run("tarball", func(t *testing.T) {
		t.Parallel()
		testTarball(t, older)
	})
	t.Run("reproducible", func(t *testing.T) {
		if testing.Short() {
			t.Skip("needs a build with -trimpath, which -short saves")
		}
		t.Parallel()
		// The same files in another place, with other times and modes.
		elsewhere := t.TempDir()
		run(t, checkout(t), "sh", "-ec", `umask 077; git ls-files -z --cached --others --exclude-standard |
			tar --null --ignore-failed-read -T - -cf - | tar -C "$0" --touch --no-same-permissions -xf -`, elsewhere)
		again := makeDist(t, elsewhere, oldVersion)
		assert.Equal(t, read(t, older.file(t, "SUMS")), read(t, again.file(t, "SUMS")))
	})
}

type packageManager struct {
	suffix          string
	install, remove []string
}

func testPackage(t *testing.T, manager packageManager, older, newer release) {
	_, err := exec.LookPath(manager.install[0])
	require.NoError(t, err, `on Debian or Ubuntu, run "make install-test-packages"`)
	h := newHost(t)
	manage := func(command []string, subject string) string {
		out, err := h.Command(h.Ctx, command[0], append(command[1:], subject)...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}

	// The machine may have a later version installed.
	_ = h.Command(h.Ctx, manager.remove[0], manager.remove[1], packageName).Run()
	reloads := h.countReloads()
	manage(manager.install, older.file(t, manager.suffix))
	assert.Equal(t, 1, reloads())
	first := h.mainJob("first")
	assert.Equal(t, "/usr/lib/systemd/system/sandbox-proxy.service\n/usr/lib/systemd/system/sandbox-proxy.socket\n",
		h.Output("sh", "-c", "find /etc/systemd /usr/lib/systemd -name 'sandbox-proxy.*' | sort"), "the units are installed, and not enabled")
	h.requireRecoverIsWired("/usr")

	var output harness.Buffer
	task := h.Run(harness.Container{ID: "live", Steps: harness.Stream("go") + " exit 7"}, h.Streams(nil, &output, nil))
	pending, err := task.Wait(h.Ctx)
	require.NoError(t, err)
	h.Eventually("the container writes", func() bool { return output.Len() > 0 })
	keeper, err := h.KeeperPid("live")
	require.NoError(t, err)
	before := h.server()
	require.Equal(t, oldVersion, before.Version)

	log := manage(manager.install, newer.file(t, manager.suffix))
	after := h.server()
	require.Equal(t, newVersion, after.Version, log)
	assert.Equal(t, 1, reloads(), "the units are the same")
	assert.NotEqual(t, before.Pid, after.Pid)
	assert.True(t, h.Alive(keeper), "the old keeper goes on")
	h.Must(h.Trigger("go"))
	status := <-pending
	require.NoError(t, status.Error())
	assert.EqualValues(t, 7, status.ExitCode())
	h.Delete(task)
	assert.Equal(t, string(harness.Numbered(0, output.Len()/harness.LineSize)), output.String())
	h.mainJob("second")

	h.Must(h.Drain(h.Ctx))
	listLedger := func() string {
		return h.Output("sh", "-c", `find "$0" -type f -exec sha256sum {} + | sort`, h.LedgerDir())
	}
	ledger := listLedger()
	manage(manager.remove, packageName)
	for _, program := range programs {
		assert.NoFileExists(t, h.HostPath("/usr/bin/"+program))
	}
	assert.NoFileExists(t, h.HostPath("/usr/lib/systemd/system/containerd.service.d/sandbox-recover.conf"))
	assert.Equal(t, ledger, listLedger())
	manage(manager.install, newer.file(t, manager.suffix))
	assert.Equal(t, first, h.recorded("first"))
}

// requireRecoverIsWired checks the files. The guest's tests show that systemd acts on them.
func (h host) requireRecoverIsWired(prefix string) {
	h.T.Helper()
	units := prefix + "/lib/systemd/system/"
	require.Contains(h.T, h.Output("cat", units+"sandbox-recover.service"), "\nExecStart=sandboxctl recover\n")
	require.Contains(h.T, h.Output("cat", units+"containerd.service.d/sandbox-recover.conf"), "\nWants=sandbox-recover.service\n")
	require.Contains(h.T, h.Output("cat", units+"sandbox-recover-docker.service"), "\nExecStart=sandboxctl recover --docker\n")
	require.Contains(h.T, h.Output("cat", units+"docker.service.d/sandbox-recover.conf"), "\nWants=sandbox-recover-docker.service\n")
}

func testTarball(t *testing.T, r release) {
	assert.Len(t, strings.Split(run(t, string(r), "sha256sum", "--check", "SHA256SUMS"), "\n"), 5)
	h := newHost(t)
	h.Output("tar", "-C", "/usr/local", "-xzf", r.file(t, ".tar.gz"))
	for _, program := range programs {
		binary, err := elf.Open(h.HostPath("/usr/local/bin/" + program))
		require.NoError(t, err)
		for _, segment := range binary.Progs {
			assert.NotContains(t, []elf.ProgType{elf.PT_INTERP, elf.PT_DYNAMIC}, segment.Type, "%s is not static", program)
		}
		require.NoError(t, binary.Close())
	}
	assert.Contains(t, h.Output(version.ShimBinary, "-version"), oldVersion)
	assert.Contains(t, h.Output("sandboxctl", "--version"), oldVersion)
	assert.FileExists(t, h.HostPath("/usr/local/lib/systemd/system/sandbox-proxy.socket"))
	h.requireRecoverIsWired("/usr/local")
	h.mainJob("job")
}
