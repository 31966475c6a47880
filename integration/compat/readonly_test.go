//go:build compat

package compat

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

const showMounts = "show /proc/self/mountinfo"

// withSubmount makes dir a shared mount with another below it. Its flags show whether the runtime has remounted it.
func withSubmount(f *harness.Fixture, dir string) string {
	f.T.Helper()
	f.Must(f.Mount("tmpfs", dir, "tmpfs", syscall.MS_NOSUID|syscall.MS_NOEXEC, ""))
	f.Must(f.Mount("", dir, "", syscall.MS_SHARED, ""))
	f.Must(f.Mount("tmpfs", filepath.Join(dir, "sub"), "tmpfs", 0, ""))
	return dir
}

// mountFlags has the flags of a container's mounts by their mount points.
type mountFlags map[string]string

// parseMounts reads the output of showMounts, and keeps what is in /v and /etc.
func parseMounts(t testing.TB, output string) mountFlags {
	t.Helper()
	mounts, err := mountinfo.GetMountsFromReader(strings.NewReader(output), nil)
	require.NoError(t, err)
	flags := mountFlags{}
	for _, m := range mounts {
		if strings.HasPrefix(m.Mountpoint, "/v/") || strings.HasPrefix(m.Mountpoint, "/etc/") {
			flags[m.Mountpoint] = m.Options
		}
	}
	return flags
}

// writable lists the writable mounts below /v.
func (flags mountFlags) writable() (points []string) {
	for point, options := range flags {
		if name, ok := strings.CutPrefix(point, "/v/"); ok && strings.HasPrefix(options, "rw") {
			points = append(points, name)
		}
	}
	slices.Sort(points)
	return points
}

// commonForms are the mounts of dir, and of the volume "named", that Docker and nerdctl both know.
func commonForms(dir string) string {
	return fmt.Sprintf(`-v %[1]s:/v/rw -v %[1]s:/v/ro:ro -v %[1]s:/v/slash/:ro -v named:/v/named:ro
		-v %[1]s:/v/rslave:ro,rslave -v %[1]s:/v/rshared:ro,rshared
		--mount type=bind,src=%[1]s,dst=/v/mount,readonly
		--mount type=bind,src=%[1]s,dst=/v/disabled,readonly,bind-recursive=disabled
		--mount type=volume,src=named,dst=/v/volume,readonly`, dir)
}

func writableForm(dir string) string {
	return "--mount type=bind,src=" + dir + ",dst=/v/writable,readonly,bind-recursive=writable"
}

func forcedForm(dir string) string {
	return "--mount type=bind,src=" + dir + ",dst=/v/forced,readonly,bind-recursive=readonly,bind-propagation=rprivate"
}

// mountBelowVolume gives a named volume a submount. The volume goes away with the node.
func mountBelowVolume(f *harness.Fixture, mountpoint string) {
	f.T.Helper()
	sub := filepath.Join(mountpoint, "sub")
	f.Must(f.Mount("tmpfs", sub, "tmpfs", 0, ""))
	f.T.Cleanup(func() { assert.NoError(f.T, f.Do(func() error { return syscall.Unmount(sub, 0) })) })
}

func linkAsStockShim(f *harness.Fixture) {
	f.T.Helper()
	f.Must(os.Symlink(filepath.Join(harness.ShimDir(), version.ShimBinary), filepath.Join(f.BinDir(), "containerd-shim-runc-v2")))
}

func TestDockerReadOnlyMountsAreAsUnderTheStockShim(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		dir := withSubmount(f, filepath.Join(f.Dir, "volume"))
		file := filepath.Join(f.Dir, "file")
		f.Must(os.WriteFile(file, nil, 0o644))
		d := harness.NewDocker(f, dockerd, nil)
		d.Docker("volume", "create", "named")
		mountBelowVolume(f, d.Docker("volume", "inspect", "--format", "{{.Mountpoint}}", "named"))
		forms := commonForms(dir) + " " + writableForm(dir)
		d.Docker(d.RunArgs("owner", "-d "+forms, "pause")...)

		run := func(runtime, api, flags string) mountFlags {
			cmd := d.DockerCommand(strings.Fields(fmt.Sprintf("run --rm --runtime %s %s %s %s", runtime, flags, harness.Image, showMounts))...)
			cmd.Env = append(cmd.Env, "DOCKER_API_VERSION="+api)
			out, err := cmd.Output()
			f.Must(err)
			return parseMounts(t, string(out))
		}
		asked := []string{"rw", "rw/sub", "writable/sub"}
		for name, tc := range map[string]struct {
			api, flags string
			writable   []string
		}{
			"every form":           {"", "--network none " + forms, asked},
			"a read-only root":     {"", "--network none --read-only " + forms, asked},
			"the host's network":   {"", "--network host " + forms, asked},
			"another's network":    {"", "--network container:owner " + forms, asked},
			"none of its files":    {"", fmt.Sprintf("--network none --ipc none -v %[1]s:/etc/hostname:ro -v %[1]s:/etc/hosts -v %[1]s:/etc/resolv.conf %s", file, forms), asked},
			"volumes-from":         {"", "--network none --volumes-from owner", asked},
			"volumes-from with ro": {"", "--network none --volumes-from owner:ro", []string{"writable/sub"}},
			"an old API": {"1.43", fmt.Sprintf("--network none -v %[1]s:/v/ro:ro --mount type=bind,src=%[1]s,dst=/v/mount,readonly -v named:/v/named:ro", dir),
				[]string{"mount/sub", "ro/sub"}},
		} {
			ours := run(harness.Runtime(), tc.api, tc.flags)
			assert.Equal(t, run("runc", tc.api, tc.flags), ours, name)
			assert.Equal(t, tc.writable, ours.writable(), name)
		}

		_, err := d.DockerCommand(d.RunArgs("forced", "--rm "+forcedForm(dir), "exit 0")...).Output()
		assert.ErrorContains(t, err, "rro is not supported", "Docker has lifted a limit that its page tells of")

		forms = "--network none " + forms + " " + forcedForm(dir)
		stock := run("runc", "", forms)
		linkAsStockShim(f)
		assert.Equal(t, stock, run("runc", "", forms), "under the stock shim's name")
	})
}

func TestNerdctlReadOnlyMountsAreAsUnderTheStockShim(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	dir := withSubmount(n.Fixture, filepath.Join(n.Dir, "volume"))
	n.nerdctl("volume", "create", "named")
	mountBelowVolume(n.Fixture, n.nerdctl("volume", "inspect", "--format", "{{.Mountpoint}}", "named"))
	// The output goes through the log, since nerdctl in the foreground can lose its end.
	run := func(runtime, flags string) mountFlags {
		n.nerdctl(n.runArgs("job", "-d --runtime "+runtime+" "+flags, showMounts)...)
		defer n.nerdctl("rm", "job")
		n.nerdctl("wait", "job")
		return parseMounts(t, n.nerdctl("logs", "-f", "job"))
	}

	forms := commonForms(dir) + " -v " + dir + ":/v/bind:ro,bind"
	stock := run(harness.StockRuntime, forms)
	assert.Equal(t, []string{"rw", "rw/sub"}, stock.writable())
	assert.Equal(t, stock, run(version.RuntimeName, forms))
	n.nerdctl(n.runArgs("owner", "-d "+forms, "pause")...)
	assert.Equal(t, stock, run(version.RuntimeName, "--volumes-from owner"))
	n.nerdctl("rm", "-f", "owner")
	assert.Empty(t, run(version.RuntimeName, writableForm(dir)).writable(), "the wish cannot be known, so read-only wins")

	forms += fmt.Sprintf(" %s %s -v %s:/v/rro:rro,rprivate", writableForm(dir), forcedForm(dir), dir)
	stock = run(harness.StockRuntime, forms)
	assert.Equal(t, []string{"rw", "rw/sub", "writable/sub"}, stock.writable())
	assert.Equal(t, stock, run(version.RuncRuntimeName, forms))
	linkAsStockShim(n.Fixture)
	assert.Equal(t, stock, run(harness.StockRuntime, forms), "under the stock shim's name")
}

func TestReadOnlyMountNeedsNothingOfTheRuntime(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	dir := withSubmount(n.Fixture, filepath.Join(n.Dir, "volume"))
	for _, answer := range []string{`echo '{"mountOptions":["ro"]}'; exit`, "exit 1"} {
		n.Must(n.WrapRuntime(`[ "$verb" != features ] || { ` + answer + `; }`))
		n.nerdctl(n.runArgs("job", "-d -v "+dir+":/v/ro:ro", showMounts)...)
		assert.Equal(t, []string{"ro/sub"}, parseMounts(t, n.nerdctl("logs", "-f", "job")).writable(), answer)
		n.nerdctl("rm", "-f", "job")
	}
}

func TestCtrsAndCRIsMountsStayAsGiven(t *testing.T) {
	t.Parallel()
	n := newCRINode(t, current)
	dir := withSubmount(n.Fixture, filepath.Join(n.Dir, "volume"))

	ctr := func(id, runtime string) mountFlags {
		return parseMounts(t, n.Output("ctr", "run", "--rm", "--runtime", runtime, "--fifo-dir", n.FIFODir(),
			"--mount", "type=bind,src="+dir+",dst=/v/ro,options=rbind:ro", "--mount", "type=bind,src="+dir+",dst=/v/rro,options=rbind:rro",
			harness.Image, id, "/workload", "show", "/proc/self/mountinfo"))
	}
	ours := ctr("ours", harness.Runtime())
	assert.Equal(t, ctr("stock", harness.StockRuntime), ours)
	assert.Equal(t, []string{"ro/sub"}, ours.writable())

	p := n.runPod("pod", "")
	id := n.crictl("create", "--no-pull", p.id, writeJSON(n.Fixture, "container", object{
		"metadata": object{"name": "job"}, "image": object{"image": harness.Image}, "args": []string{"pause"},
		"mounts": []object{
			{"host_path": dir, "container_path": "/v/ro", "readonly": true},
			{"host_path": dir, "container_path": "/v/rro", "readonly": true, "recursive_read_only": true},
		},
	}), p.config)
	n.crictl("start", id)
	assert.Equal(t, []string{"ro/sub"}, parseMounts(t, n.crictl("exec", "--sync", id, "/workload", "show", "/proc/self/mountinfo")).writable())
}
