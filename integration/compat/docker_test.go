//go:build compat

package compat

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// withEachDocker runs a test under both versions of dockerd, each in a node of its own.
func withEachDocker(t *testing.T, test func(t *testing.T, f *harness.Fixture, dockerd string)) {
	t.Helper()
	t.Parallel()
	for _, dockerd := range []string{harness.Docker26, harness.Docker29} {
		t.Run(dockerd, func(t *testing.T) {
			t.Parallel()
			test(t, harness.New(t, harness.Options{Namespace: "moby", Lenient: true}), dockerd)
		})
	}
}

func TestDockerRunsContainers(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		job := d.DockerCommand(d.RunArgs("job", "-i", "cat exit 42")...)
		job.Stdin = strings.NewReader(numbered(10000))
		out, err := job.Output()
		require.ErrorContains(t, err, "exit status 42")
		assertSameText(t, numbered(10000), string(out))

		id := d.Docker(d.RunArgs("service", "-dt", "trap TERM 7 echo ready mark ready pause")...)
		d.AwaitMark("ready")
		assert.Equal(t, "inside", d.Docker("exec", "service", "/workload", "echo", "inside"))
		d.Docker("pause", "service")
		d.Docker("unpause", "service")
		d.Docker("stop", "--time", "60", "service")
		assert.Equal(t, "ready", d.Docker("logs", "service"))
		state, record := d.Inspect("service"), f.Record(id)
		assert.Equal(t, 7, state.ExitCode)
		assert.Equal(t, new(uint32(7)), record.ExitCode)
		assert.WithinDuration(t, record.ExitedAt, state.FinishedAt, 0)
	})
}

func TestDockerRemappedUserCanOpenItsOutput(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		etc := filepath.Join(f.Dir, "etc")
		f.Must(os.Mkdir(etc, 0o755))
		f.Must(os.WriteFile(filepath.Join(etc, "subuid"), []byte("daemon:100000:65536\n"), 0o644))
		f.Must(os.WriteFile(filepath.Join(etc, "subgid"), []byte("daemon:200000:65536\n"), 0o644))
		f.Must(f.Mount("overlay", "/etc", "overlay", syscall.MS_RDONLY, "lowerdir="+etc+":/etc"))
		d := harness.NewDocker(f, dockerd, map[string]any{"userns-remap": "daemon"})

		// The step opens a path from /shared, and appends the line x.
		const steps = "echo a mark ../dev/stdout echo b"
		assert.Contains(t, d.Docker(d.RunArgs("mapped", "--rm", "show /proc/self/uid_map")...), "100000")
		assert.Equal(t, "a\nx\nb", d.Docker(d.RunArgs("root", "--rm", steps)...))
		assert.Equal(t, "a\nx\nb", d.Docker(d.RunArgs("user", "--rm --user 1000", steps)...))
		d.Docker(d.RunArgs("service", "-d", "pause")...)
		assert.Equal(t, "a\nx\nb", d.Docker(strings.Fields("exec service /workload "+steps)...))

		dir := withSubmount(f, filepath.Join(f.Dir, "volume"))
		mounts := d.Docker(d.RunArgs("reader", "--rm -v "+dir+":/v/ro:ro "+writableForm(dir), showMounts)...)
		assert.Equal(t, []string{"writable/sub"}, parseMounts(t, mounts).writable())
	})
}

// TestDockerInstalledAsDocumented holds both ways of giving options to what the Docker page says of them.
func TestDockerInstalledAsDocumented(t *testing.T) {
	t.Parallel()
	blocks := examplesOf(t, "docker.md", "json")
	require.Len(t, blocks, 3, "each example needs a test")
	underOwnName, underStockName := []byte(blocks[1]), []byte(blocks[2])

	// run starts Docker with an example, and reports whether a submount of a read-only volume can be written.
	run := func(f *harness.Fixture, dockerd string, example []byte) (d *harness.Docker, id string, writable bool) {
		config := map[string]any{"default-runtime": "runc"}
		f.Must(json.Unmarshal(example, &config))
		volume := filepath.Join(f.Dir, "volume")
		f.Must(f.Mount("tmpfs", filepath.Join(volume, "sub"), "tmpfs", 0, ""))
		d = harness.NewDocker(f, dockerd, config)
		out, err := d.DockerCommand(d.RunArgs("writer", "-v "+volume+":/v:ro", "mark ../v/sub/file")...).CombinedOutput()
		if err != nil {
			require.Contains(f.T, string(out), "read-only file system")
		}
		id = d.Docker(d.RunArgs("service", "-d", "pause")...)
		f.Record(id) // it has our shim
		assert.Regexp(f.T, dockerGetsOurShim, f.Output("sandboxctl", "doctor"))
		return d, id, err == nil
	}
	t.Run("under the stock shim's name", func(t *testing.T) {
		withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
			linkAsStockShim(f)
			d, _, writable := run(f, dockerd, underStockName)
			assert.False(t, writable)
			id := d.Docker(d.RunArgs("other", "-d --runtime other-root", "pause")...)
			assert.DirExists(t, f.HostPath("/run/other-root/moby/"+id))
			f.Record(id)
		})
	})
	t.Run("under its own name", func(t *testing.T) {
		withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
			const documentedPath = "/etc/docker/sandbox.toml"
			require.Contains(t, string(underOwnName), documentedPath)
			options := filepath.Join(f.Dir, "options.toml")
			f.Must(os.WriteFile(options, []byte("root = '/run/other-root'"), 0o644))
			_, id, writable := run(f, dockerd, []byte(strings.ReplaceAll(string(underOwnName), documentedPath, options)))
			assert.False(t, writable)
			assert.DirExists(t, f.HostPath("/run/other-root/moby/"+id))
		})
	})
}
