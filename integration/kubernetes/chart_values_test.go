//go:build kubernetes

package kubernetes

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/settings"
)

// render has Helm print the chart's manifests, with a file of values.
func render(t *testing.T, values string, args ...string) (string, error) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "values.yaml")
	require.NoError(t, os.WriteFile(file, []byte(values), 0o644))
	args = append([]string{"template", "sandbox", releaseFile(t, olderRelease, "*.tgz"), "--values", file}, args...)
	out, err := exec.Command(filepath.Join(harness.ToolsDir(), "helm"), args...).CombinedOutput()
	return string(out), err
}

func TestChartRefusesBadSettings(t *testing.T) {
	for _, bad := range []string{
		"ledger_max_ag: 90d", "ledger_max_age: 90", "ledger_max_age: 3 months", "ledger_max_age: 0d", "ledger_max_runs: 0", "ledger_max_runs: '5'",
		"ledger_wait: 2s", "ledger_dir: ledger", "spool_limit: lots", "spool_limit: 64Mi", "spool_limit: -1", "no_pivot_root: 'true'", `binary_name: "a\nb"`,
	} {
		out, err := render(t, "settings: {"+bad+"}")
		assert.Error(t, err, bad)
		assert.Contains(t, out, "/settings", bad)
	}
}

func TestChartGivesSettingsThatTheShimReads(t *testing.T) {
	out, err := render(t, `settings: {ledger_dir: /data/ledger, ledger_max_age: 1d12h, ledger_max_runs: 5000000, ledger_wait: 20ms,
  spool_limit: 16MiB, spool_total_limit: 10000000000, spool_min_free: 1.5G, binary_name: 'a "b" & é', root: /run/r, systemd_cgroup: false,
  no_pivot_root: true, no_new_keyring: true, shim_cgroup: /shims, io_uid: 0, io_gid: 4294967294, criu_work_path: /w}`)
	require.NoError(t, err, out)
	argument, err := strconv.Unquote(regexp.MustCompile(`"--settings=.*`).FindString(out))
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "settings.toml")
	require.NoError(t, os.WriteFile(file, []byte(argument[len("--settings="):]), 0o644))
	read, err := settings.Load(file)
	require.NoError(t, err)
	assert.Equal(t, 5_000_000, read.LedgerMaxRuns)
	assert.EqualValues(t, 10_000_000_000, read.SpoolTotalLimit)
	assert.Equal(t, `a "b" & é`, read.Runtime.BinaryName)
}

func TestChartValues(t *testing.T) {
	plain, err := render(t, "")
	require.NoError(t, err, plain)
	assert.NotContains(t, plain, "runtimeClassName")
	for values, want := range map[string]string{
		"podLabels: {team: nodes, app.kubernetes.io/instance: other}":  `"app.kubernetes.io/instance":"sandbox",.*"team":"nodes"`,
		"affinity: {nodeAffinity: {}}":                                 `affinity: {"nodeAffinity":{}}`,
		"{tolerations: [], startupTaint: example.com/new}":             `(?s)tolerations: \[{"key":"example.com/new".*--startup-taint=example.com/new\n`,
		"containerd: {stockHandler: crun}":                             `(?s)runtimeClassName: sandbox-installer-crun\n.*name: sandbox-installer-crun\n`,
		"metrics: {podMonitor: {enabled: true, labels: {release: p}}}": `(?s)kind: PodMonitor.*"release":"p".*port: metrics`,
		"metrics: {prometheusRule: {enabled: true}}":                   `(?s)kind: PrometheusRule.*"alert":"SandboxShimKeeperLost".*{{ \$labels.instance }}`,
	} {
		out, err := render(t, values)
		require.NoError(t, err, out)
		assert.Regexp(t, want, out)
		assert.NotRegexp(t, want, plain)
	}

	turns := regexp.MustCompile(`--turns=.*`).FindString
	narrowed, _ := render(t, "affinity: {nodeAffinity: {}}")
	changed, _ := render(t, "defaultRuntime: true")
	assert.NotEqual(t, turns(plain), turns(narrowed), "a failed node that is left out must lose its turn")
	assert.Equal(t, turns(plain), turns(changed), "any other must keep it")

	old, err := render(t, "", "--kube-version", "v1.29.15-eks-1")
	require.NoError(t, err, old)
	assert.NotContains(t, old, "ValidatingAdmissionPolicy")
	assert.Contains(t, plain, "ValidatingAdmissionPolicy")
}
