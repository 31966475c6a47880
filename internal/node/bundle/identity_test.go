package bundle

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

func write(t *testing.T, path, content string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
}

func identify(t *testing.T, root, id, config string) (string, ledgerfile.Identity) {
	dir := Dir(filepath.Join(root, id))
	write(t, dir.Join("config.json"), config)
	spec, err := dir.Spec()
	require.NoError(t, err)
	name, who, _ := dir.Identify(id, spec)
	return name, who
}

func TestAttemptComesFromTheAnnotationOrTheLogs(t *testing.T) {
	root := t.TempDir()
	write(t, filepath.Join(root, "pod", "config.json"), fmt.Sprintf(`{"annotations":{"io.kubernetes.cri.sandbox-log-directory":%q}}`, root+"/logs"))
	attempt := func(extra string) *uint32 {
		_, who := identify(t, root, "member", `{"annotations":{"io.kubernetes.cri.sandbox-id":"pod","io.kubernetes.cri.container-name":"app"`+extra+`}}`)
		return who.Attempt
	}
	assert.Nil(t, attempt(""))
	for _, name := range []string{"9.log", "10.log", "77.log.20260301-120000", "99"} {
		write(t, filepath.Join(root, "logs", "app", name), "")
	}
	assert.Equal(t, new(uint32(10)), attempt(""))
	assert.Equal(t, new(uint32(3)), attempt(`,"io.kubernetes.container.restartCount":"3"`))
}

func TestDockerNameIsNotThatOfTheNetworksOwner(t *testing.T) {
	root := t.TempDir()
	for id, name := range map[string]string{"aaa": "/web", "bbb": "/sidecar"} {
		write(t, filepath.Join(root, "containers", id, "config.v2.json"), fmt.Sprintf(`{"ID":%q,"Name":%q,"Config":{"Image":"nginx"}}`, id, name))
	}
	config := fmt.Sprintf(`{"mounts":[{"destination":"/etc/hostname","source":%q}]}`, root+"/containers/aaa/hostname")
	name, who := identify(t, root, "bbb", config)
	assert.Equal(t, "sidecar", name)
	assert.Equal(t, ledgerfile.Identity{ContainerName: "sidecar", Image: "nginx"}, who)
	name, who = identify(t, root, "ccc", config)
	assert.Empty(t, name)
	assert.Zero(t, who)
}
