package runtime

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/settings"
)

func TestOnlyRuncAndCrunThemselvesAreBypassed(t *testing.T) {
	for _, c := range []struct {
		name, content string
		native        bool
	}{{"runc", "\x7fELF", true}, {"crun", "\x7fELF", true}, {"runsc", "\x7fELF", false}, {"runc", "#!/bin/sh\n", false}} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, c.name), []byte(c.content), 0o700))
		oci, err := Resolve(settings.Runtime{BinaryName: c.name, Root: "/state"}, "ns", "", "/nowhere:"+dir)
		require.NoError(t, err)
		assert.Equal(t, OCI{Path: filepath.Join(dir, c.name), Root: "/state/ns", Native: c.native}, oci)
	}
	_, err := Resolve(settings.Runtime{}, "ns", "", "/nowhere")
	assert.EqualError(t, err, `OCI runtime "runc": executable file not found in $PATH (/nowhere)`)
}

func TestSystemdIsInferredUnlessSet(t *testing.T) {
	assert.True(t, usesSystemd(settings.Runtime{}, "system.slice:nerdctl:web"))
	assert.False(t, usesSystemd(settings.Runtime{}, "/default/web"))
	assert.False(t, usesSystemd(settings.Runtime{}, "/odd:but:absolute"))
	assert.False(t, usesSystemd(settings.Runtime{SystemdCgroup: new(false)}, "system.slice:nerdctl:web"))
	assert.True(t, usesSystemd(settings.Runtime{SystemdCgroup: new(true)}, ""))
}

func TestFailureCarriesTheRuntimesLastError(t *testing.T) {
	log := []byte(`{"level":"error","msg":"first"}` + "\ntorn{\n" + `{"level":"error","msg":"file does not exist\n"}` + "\n" + `{"level":"warning","msg":"later"}`)
	err := Failure("create", log, []byte("noise"), "exit status 1")
	require.EqualError(t, err, "OCI runtime create failed: file does not exist")
	assert.False(t, errdefs.IsNotFound(err), "containerd would take that for a missing task")

	assert.EqualError(t, Failure("start", nil, []byte("no log\n"), "exit status 3"), "OCI runtime start failed: exit status 3: no log")
}

func TestFailureTellsAContainerThatIsGone(t *testing.T) {
	for _, c := range []struct {
		verb, words string
		gone        bool
	}{
		{"delete", "container does not exist", true},
		{"delete", "cannot open directory `/run/containerd/runc/default/c`: No such file or directory", true},
		{"delete", "cannot open directory `/run/containerd/runc/default/c`: Permission denied", false},
		{"delete", "device or resource busy", false},
		{"delete", "container not running", false},
		{"kill", "container not running", true},
		{"kill", "error opening file `/run/containerd/runc/default/c/status`: No such file or directory", true},
		{"kill", "container process not found, the pid was reused", true},
	} {
		assert.Equal(t, c.gone, errdefs.IsNotFound(Failure(c.verb, nil, []byte(c.words), "")), "%s: %s", c.verb, c.words)
	}
}

func TestCgroupHoldsOnlyItsOwnProcesses(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, "child"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("7\n123\n"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "child", "cgroup.procs"), []byte("12\n"), 0o600))
	cgroup := Cgroup{Unified: "../../.." + dir} // The path starts at /sys/fs/cgroup.
	assert.True(t, cgroup.Holds(123))
	assert.False(t, cgroup.Holds(12))
	assert.False(t, Cgroup{Unified: cgroup.Unified + "/gone"}.Holds(123))
}
