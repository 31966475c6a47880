package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// findings returns what a check prints, having seen that all but "ok" has a remedy.
func findings(t *testing.T, check func(*checkup)) string {
	t.Helper()
	var out strings.Builder
	c := &checkup{out: &out}
	check(c)
	text := "\n" + out.String()
	require.Equal(t, c.faults, strings.Count(text, "\nFAULT"), text)
	require.Equal(t, c.faults+strings.Count(text, "\nwarn"), strings.Count(text, "remedy: "), text)
	return out.String()
}

func tree(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o700))
	}
	return dir
}

func TestDoctorVersions(t *testing.T) {
	for release, want := range map[string]string{"4.19.0-27": "^FAULT", "5.4.0": "^FAULT", "5.10.0-8-amd64": "^ok", "6.1": "^ok"} {
		assert.Regexp(t, want, findings(t, func(c *checkup) { c.checkKernel(release) }), release)
	}
	for release, want := range map[string]bool{"v1.6.39": true, "1.6.20~ds1": true, "v1.7.32-k3s1": false, "2.4.2+unknown": false, "devel": false} {
		assert.Equal(t, want, discovery.OlderThan(release, 1, 7), release)
	}
}

func TestDoctorCgroups(t *testing.T) {
	for want, files := range map[string]map[string]string{
		"^ok.*v2":   {"cgroup.controllers": "cpu memory pids\n"},
		"^warn.*v2": {"cgroup.controllers": "cpu pids\n"},
		"^ok.*v1":   {"memory/cgroup.procs": ""},
		"^warn.*v1": {"cpu/cgroup.procs": ""},
		"^FAULT":    {},
	} {
		assert.Regexp(t, want, findings(t, func(c *checkup) { c.checkCgroups(tree(t, files)) }))
	}
}

func TestDoctorConfiguration(t *testing.T) {
	handler := func(plugin string) string {
		return `[plugins."` + plugin + `".containerd.runtimes.sandbox]` + "\nruntime_type = '" + version.RuntimeName + "'\n"
	}
	for want, config := range map[string]string{
		"^ok.*no CRI handler":          "version = 3\nimports = ['config.toml']",
		`^ok.*"sandbox" in .*config\.`: "version = 2\n" + handler(discovery.OldCRIPlugin),
		`^ok.*"sandbox" in .*extra\.`:  "version = 3\nimports = ['conf.d/*.toml']",
		"^FAULT.*version 3 does not":   "version = 3\n" + handler(discovery.OldCRIPlugin),
		"^FAULT.*/no/such/shim":        "version = 3\n" + handler(discovery.NewCRIPlugin) + "runtime_path = '/no/such/shim'",
		"^warn.*options table":         "version = 3\n" + handler(discovery.NewCRIPlugin) + "options = {NoNewKeyring = true}",
		"^FAULT.*unknown key":          "version = 3\n" + handler(discovery.NewCRIPlugin) + "options = {Socks = true}",
		"^FAULT.*/no/such/cgroup":      "version = 3\n" + handler(discovery.NewCRIPlugin) + "options = {ShimCgroup = '/no/such/cgroup'}",
		"^FAULT.*/no/such/options":     "version = 3\n" + handler(discovery.NewCRIPlugin) + "options = {ConfigPath = '/no/such/options'}",
		"^FAULT.*sandboxer":            "version = 3\n" + handler(discovery.NewCRIPlugin) + "sandboxer = 'shim'",
		"^FAULT.*Sandbox API":          "version = 2\n" + handler(discovery.OldCRIPlugin) + "sandbox_mode = 'shim'",
		"^ok":                          "version = 3\n" + handler(discovery.NewCRIPlugin) + "sandboxer = 'podsandbox'",
		"^FAULT.*config.toml:2":        "version = 3\n[plugins",
	} {
		dir := tree(t, map[string]string{"config.toml": config, "conf.d/extra.toml": "version = 3\n" + handler(discovery.NewCRIPlugin)})
		assert.Regexp(t, want, findings(t, func(c *checkup) {
			c.checkConfiguration(daemonView{Process: discovery.Process{ConfigPath: filepath.Join(dir, "config.toml")}, version: "v2.4.2"})
		}))
	}
}

func TestDoctorFaultsOurOwnTypeWhereContainerdAsksOnlyRuncForFeatures(t *testing.T) {
	const handler = `[plugins."` + discovery.OldCRIPlugin + `".containerd.runtimes.sandbox]` + "\n"
	shim := filepath.Join(tree(t, map[string]string{version.ShimBinary: ""}), version.ShimBinary)
	dir := tree(t, map[string]string{
		"own.toml":  handler + "runtime_type = '" + version.RuntimeName + "'",
		"path.toml": handler + "runtime_type = 'io.containerd.runc.v2'\nruntime_path = '" + shim + "'\noptions = {nonewkeyring = true, Socks = true}",
	})
	check := func(file, release string) string {
		d := daemonView{Process: discovery.Process{ConfigPath: filepath.Join(dir, file)}, version: release}
		return findings(t, func(c *checkup) { c.checkConfiguration(d) })
	}
	const good, bad = `^ok.*"sandbox"`, "^FAULT.*makes containerd panic"
	for release, want := range map[string]string{
		"v1.7.32": good, "v2.0.14": bad, "2.2.6-k3s1": bad, "v2.2.7": good, "2.2.10": good, "v2.3.0": bad, "2.3.3+unknown": bad, "v2.3.4": good, "v2.4.2": good, "devel": good,
	} {
		assert.Regexp(t, want, check("own.toml", release), release)
		assert.Regexp(t, good, check("path.toml", release), release)
	}
}

func TestDoctorKnowsAHandlerByEitherName(t *testing.T) {
	for _, name := range []string{"io.containerd.sandbox.v2", "io.containerd.runc.sandbox.v2"} {
		dir := tree(t, map[string]string{"config.toml": `plugins."` + discovery.OldCRIPlugin + `".containerd.runtimes.ours.runtime_type = '` + name + "'"})
		d := daemonView{Process: discovery.Process{ConfigPath: filepath.Join(dir, "config.toml")}, version: "v2.4.2"}
		assert.Contains(t, findings(t, func(c *checkup) { c.checkConfiguration(d) }), `CRI handler "ours"`, name)
	}
}

func TestDoctorPrograms(t *testing.T) {
	const shim = "#!/bin/sh\necho '  Version:  1.0'"
	for want, files := range map[string]map[string]string{
		"^FAULT.*not on containerd's PATH": {stockShim: shim},
		`^FAULT.*status 3.*\\x1bboom`:      {version.ShimBinary: "#!/bin/sh\nprintf '\\033boom'; exit 3"},
		"\nFAULT +keeper.*not beside":      {version.ShimBinary: shim},
		"\nwarn +keeper.*unlike the shim":  {version.ShimBinary: shim, version.KeeperBinary: "#!/bin/sh\necho " + version.KeeperBinary + " 0.9"},
	} {
		d := daemonView{Process: discovery.Process{Env: []string{"PATH=" + tree(t, files)}}}
		assert.Regexp(t, want, findings(t, func(c *checkup) { c.checkShim(t.Context(), d) }))
		assert.Regexp(t, "^FAULT.*crun is not on", findings(t, func(c *checkup) { c.checkRuntime(t.Context(), d, "crun") }))
	}
}

func TestDoctorLedger(t *testing.T) {
	o := newOffline(t)
	path := o.put("job", 0, 0)
	assert.Contains(t, findings(t, func(c *checkup) { c.checkLedger(o.root, "") }), "1 record, all readable")
	assert.Regexp(t, "^FAULT.*not a directory", findings(t, func(c *checkup) { c.checkLedger(o.root, path+"/ledger") }))
	for want, content := range map[string]string{"\nFAULT.*damaged": "", "\nwarn.*newer format": "sandboxshim-ledger 2\n"} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		assert.Regexp(t, want, findings(t, func(c *checkup) { c.checkLedger(o.root, "") }))
	}
}
