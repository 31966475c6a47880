package main

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRecoverRefusesBadInput(t *testing.T) {
	dir := t.TempDir()
	socket, relative, broken := filepath.Join(dir, "c.sock"), filepath.Join(dir, "relative.toml"), filepath.Join(dir, "broken.toml")
	require.NoError(t, os.WriteFile(relative, []byte("root = 'data'"), 0o644))
	require.NoError(t, os.WriteFile(broken, []byte("root = "), 0o644))
	for want, args := range map[string][]string{
		"give that containerd's --root or --config": nil,
		"--timeout must be more than zero":          {"--root", dir, "--timeout", "0s"},
		"--config: there is no":                     {"--config", filepath.Join(dir, "missing")},
		"has a relative path":                       {"--config", relative},
		"broken.toml:1":                             {"--config", broken},
		"unexpected argument":                       {"--root", dir, "now"},
	} {
		var stdout, stderr bytes.Buffer
		assert.Equal(t, 1, run(t.Context(), append([]string{"sandboxctl", "--address", socket, "recover"}, args...), &stdout, &stderr))
		assert.Contains(t, stderr.String(), want)
	}
}

func TestDoctorJudgesTheRecoverUnit(t *testing.T) {
	const wired = "WantedBy=containerd.service\nBefore=shutdown.target containerd.service\n"
	unit := recoverUnit{name: "sandbox-recover.service", daemon: "containerd.service"}
	for shown, want := range map[string]string{
		"LoadState=masked\nResult=success\n" + wired:                             "is turned off",
		"LoadState=not-found\nResult=success\n":                                  "no usable",
		"LoadState=loaded\nResult=exit-code\n" + wired:                           "failed when it last ran",
		"LoadState=loaded\nResult=success\nWantedBy=\nBefore=containerd.service": "does not run before containerd.service",
	} {
		unit.read(shown)
		problem, remedy := unit.judge()
		assert.Contains(t, problem, want)
		assert.NotEmpty(t, remedy)
	}
	unit.read("LoadState=loaded\nResult=success\n" + wired)
	problem, _ := unit.judge()
	assert.Empty(t, problem)
}
