package installer

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

func TestEditsKeepAllOtherText(t *testing.T) {
	const text = `# top
[a]   # header
list = [
  "[a.b]", # not a header

]

# about b
[a.'b']
note = """
# not a comment
"""
[a.B.below]
x = 1 # trailing

[c]
b.y = 2`
	for name, save := range map[string]func(string) string{
		"plain":   func(s string) string { return s },
		"CRLF":    func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		"BOM":     func(s string) string { return discovery.ByteOrderMark + s },
		"indents": func(s string) string { return strings.ReplaceAll(s, "\n[", "\n\t[") },
	} {
		t.Run(name, func(t *testing.T) {
			before, _, _ := strings.Cut(text, "[a.'b']")
			assert.Equal(t, save(before+"\n[c]\nb.y = 2"), withoutKey(save(text), []string{"a", "b"}))
			assert.Equal(t, save(strings.TrimSuffix(text, "b.y = 2")), withoutKey(save(text), []string{"c", "b"}))
			assert.Equal(t, save(strings.TrimSuffix(text, "2"))+"3\n", withValue(save(text), []string{"c", "b", "y"}, "3"))
			assert.Equal(t, strings.Replace(save(text), "b.y", "d.e = 4\nb.y", 1), withValue(save(text), []string{"c", "d", "e"}, "4"))
		})
	}
	assert.Equal(t, "[runtimes.Ours]\n", withoutKey("[Runtimes.ours]\n[runtimes.Ours]\n", []string{"runtimes", "ours"}))
	const template = "{{ template \"base\" . }}\n[a]\n"
	assert.Equal(t, template, withoutKey(template, []string{"a"}))
}

func TestALostMarkCostsTheOperatorNoLine(t *testing.T) {
	const original = "[plugins.cri.containerd]\ndefault_runtime_name = 'runc'\nsnapshotter = 'native'\n"
	edited := addition{plugin: "cri", isDefault: true}.mergedInto(original)
	assert.Equal(t, original, unmarked(edited))
	assert.Equal(t, strings.ReplaceAll(original, "\n", "\r\n"), unmarked(strings.ReplaceAll(edited, "\n", "\r\n")))
	for _, mark := range []string{beginMark, endMark} {
		assert.Equal(t, original, unmarked(strings.Replace(edited, mark+"\n", "", 1)))
	}
}

func TestSystemdReloadsOnlyForAChangeOfMeaning(t *testing.T) {
	dir := t.TempDir()
	shipped := filepath.Join(dir, "lib/systemd/system")
	require.NoError(t, os.CopyFS(shipped, os.DirFS("../../packaging/systemd")))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "systemctl"), []byte("#!/bin/sh\necho $1 >>"+dir+"/calls"), 0o700))
	t.Setenv("PATH", dir)
	n := &node{Options: Options{Release: dir, BinDir: "/opt/bin", Recover: true}, root: "/data", unitDir: filepath.Join(dir, "etc")}
	n.containerd.Unit = "containerd.service"
	reloadsAfter := func(installed bool) int {
		units, err := n.units(installed)
		require.NoError(t, err)
		require.NoError(t, setUnits(t.Context(), units))
		calls, _ := os.ReadFile(filepath.Join(dir, "calls"))
		return strings.Count(string(calls), "daemon-reload")
	}
	dropIn := filepath.Join(n.unitDir, "containerd.service.d/sandbox-handler.conf")

	assert.Equal(t, 1, reloadsAfter(true))
	content, _ := os.ReadFile(dropIn)
	assert.Contains(t, string(content), `ExecStartPre="-/opt/bin/sandboxctl" --root "/data" restore-handler`)
	n.Default = true
	service, _ := os.ReadFile(filepath.Join(shipped, recoverUnit))
	require.NoError(t, os.WriteFile(filepath.Join(shipped, recoverUnit), append([]byte("# A later release's comment.\n\n"), service...), 0o600))
	assert.Equal(t, 1, reloadsAfter(true))
	n.Recover = false
	assert.Equal(t, 2, reloadsAfter(true))
	assert.FileExists(t, dropIn)
	assert.Equal(t, 3, reloadsAfter(false))
	assert.Equal(t, 3, reloadsAfter(false))
	assert.NoFileExists(t, dropIn)

	// The next run must find the reload still to be done.
	require.NoError(t, os.Remove(filepath.Join(dir, "systemctl")))
	units, err := n.units(true)
	require.NoError(t, err)
	require.Error(t, setUnits(t.Context(), units))
	assert.NoFileExists(t, dropIn)
}
