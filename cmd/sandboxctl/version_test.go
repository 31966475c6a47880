package main

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

func TestVersion(t *testing.T) {
	o := newOffline(t)
	for args, want := range map[string]string{"--json=false": "Version:     " + version.Version + "\n", "--json": `"version":"` + version.Version + `"`} {
		code, stdout, stderr := o.run("version", args)
		require.Zero(t, code, stderr)
		assert.Contains(t, stdout, want)
	}
}

func TestDoctorJSON(t *testing.T) {
	o := newOffline(t)
	code, stdout, _ := o.run("doctor", "--json", "--root", o.root)
	assert.Equal(t, 1, code)
	var report doctorReport
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	assert.False(t, report.OK)
	assert.Positive(t, report.Faults)
	assert.True(t, slices.ContainsFunc(report.Findings, func(f finding) bool {
		return f.Verdict == "fault" && f.Subject == "containerd" && f.Message != "" && f.Remedy != ""
	}), stdout)
}
