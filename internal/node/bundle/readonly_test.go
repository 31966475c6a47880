package bundle

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func bind(source, destination string, options ...string) mount {
	return mount{Source: source, Destination: destination, Options: options}
}

func wanted(spec Spec, fromDocker bool) (destinations []string) {
	for _, i := range spec.WantRecursiveReadOnly("id", fromDocker) {
		destinations = append(destinations, spec.Mounts[i].Destination)
	}
	return destinations
}

func TestDockersRecordSaysWhichMountsAreRecursive(t *testing.T) {
	root := t.TempDir()
	write(t, root+"/containers/id/config.v2.json", `{"ID":"id","MountPoints":{
		"/ro":       {"Spec":{"BindOptions":null}},
		"/writable": {"Spec":{"BindOptions":{"ReadOnlyNonRecursive":true}}},
		"/locked":   {"RW":true}}}`)
	spec := Spec{Mounts: []mount{
		bind("sysfs", "/sys", "ro"),
		bind("/a", "/ro", "rbind", "ro"),
		bind("/a", "/writable", "rbind", "ro"),
		bind("/a", "/locked", "rbind", "rprivate", "ro"), // In a user namespace, dockerd repeats the source's flags.
		bind("/a", "/device", "rbind", "ro"),
	}}
	assert.Empty(t, wanted(spec, false))
	assert.Equal(t, []string{"/ro", "/writable", "/locked", "/device"}, wanted(spec, true), "without the record")

	spec.Root.Path = root + "/overlay2/layer/merged"
	assert.Equal(t, []string{"/ro"}, wanted(spec, false), "found by the root file system")

	spec.Root.Path = "rootfs"
	spec.Mounts = append(spec.Mounts, bind(root+"/containers/other/hosts", "/etc/hosts", "rbind", "ro"))
	assert.Equal(t, []string{"/ro", "/etc/hosts"}, wanted(spec, false), "found by another container's file")
}

func TestNerdctlsAnnotationsSayWhichMountsAreRecursive(t *testing.T) {
	spec := Spec{
		Annotations: map[string]string{"nerdctl/namespace": "default"},
		Mounts: []mount{
			bind("/a", "/ro", "ro", "rbind"),
			bind("/a", "/rro", "rro", "rbind", "ro"),
			bind("/a", "/locked", "rbind", "ro"),
			bind("/a", "/image", "bind", "ro"),
			bind("/a", "/device", "rbind", "ro"),
		},
	}
	assert.Equal(t, []string{"/ro", "/locked", "/device"}, wanted(spec, false), "without the annotations")

	spec.Annotations["nerdctl/mounts.0"] = `{"Type":"bind","Destination":"/ro/"}`
	spec.Annotations["nerdctl/mounts.1"] = `{"Type":"bind","Destination":"/rro"}`
	spec.Annotations["nerdctl/mounts.2"] = `{"Type":"bind","Destination":"/locked","RW":true}`
	spec.Annotations["nerdctl/mounts.3"] = `{"Type":"image","Destination":"/image"}`
	assert.Equal(t, []string{"/ro"}, wanted(spec, false))

	spec.Annotations[criPrefix+"container-type"] = "container"
	assert.Empty(t, wanted(spec, false), "a pod that has nerdctl's annotations")
}

func TestMakeRecursiveReadOnlyChangesNothingElse(t *testing.T) {
	config := func(option string) string {
		return `{"future":{"limit":18446744073709551615},"mounts":[{"options":["rbind","ro"]},` +
			`{"future":null,"options":["rbind","` + option + `","nodev","ro"]}]}`
	}
	dir := t.TempDir()
	path := filepath.Join(dir, "config.json")
	write(t, path, config("ro"))
	require.NoError(t, os.Chmod(path, 0o644))
	root, err := os.OpenRoot(dir)
	require.NoError(t, err)
	defer root.Close()
	reader, err := os.Open(path)
	require.NoError(t, err)
	defer reader.Close()

	for range 2 {
		require.NoError(t, MakeRecursiveReadOnly(root, []int{1}))
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, config("rro"), string(content))
	}
	var seen json.RawMessage
	require.NoError(t, json.NewDecoder(reader).Decode(&seen))
	assert.Equal(t, config("ro"), string(seen), "the file was edited in place")
	stat, err := os.Stat(path)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o644), stat.Mode())
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
}
