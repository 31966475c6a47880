//go:build install

package install

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

var programs = []string{version.KeeperBinary, version.ShimBinary, "sandboxctl"}

// A host has containerd running and no shim of ours installed.
type host struct{ *harness.Fixture }

func newHost(t *testing.T) host {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	goEnv := strings.Split(run(t, ".", "go", "env", "GOROOT", "GOCACHE", "GOMODCACHE"), "\n")
	node, err := harness.Start(ctx, harness.Options{
		NoContainerd: true,
		ShimDir:      t.TempDir(),
		Path:         []string{"/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", harness.ToolsDir(), goEnv[0] + "/bin"},
		// A node has no network, so modules come from the cache.
		Env: []string{"GOCACHE=" + goEnv[1], "GOMODCACHE=" + goEnv[2], "GOPROXY=off", "GOSUMDB=off", "CGO_ENABLED=0"},
	})
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(node.Diagnostics())
		} else {
			assert.NoError(t, node.Drain(ctx))
		}
		assert.NoError(t, node.Close())
	})
	h := host{&harness.Fixture{Node: node, T: t, Ctx: node.Context(ctx)}}

	for _, dir := range []string{"/usr", "/etc", "/var/cache", "/var/lib", "/var/log"} {
		changes := filepath.Join("/run/overlays", dir)
		h.Output("mkdir", "-p", changes+"/upper", changes+"/work")
		h.Must(h.Mount("overlay", dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", dir, changes)))
	}
	// The machine's own installation must not stand in for the one under test.
	for _, program := range programs {
		h.Output("rm", "-f", "/usr/bin/"+program, "/usr/local/bin/"+program)
	}
	h.Up()
	h.Must(h.ImportImage(h.Ctx, h.Namespace))
	return h
}

// countReloads makes it seem that systemd runs, and returns how often it has been told to reload.
func (h host) countReloads() func() int {
	calls := filepath.Join(h.Dir, "systemctl.log")
	h.Output("sh", "-ec", `mkdir -p /run/systemd/system; rm -f /usr/bin/systemctl
		printf '#!/bin/sh\necho "$@" >>%s\n' "$0" >/usr/bin/systemctl; chmod +x /usr/bin/systemctl`, calls)
	return func() int {
		log, _ := os.ReadFile(calls)
		return strings.Count(string(log), "daemon-reload")
	}
}

// mainJob runs a container that exits 42 while containerd is down, and checks what is known of it afterwards.
func (h host) mainJob(id string) harness.Exit {
	h.T.Helper()
	task := h.Run(harness.Container{ID: id, Steps: "await " + id + " exit 42"}, nil)
	h.Down(syscall.SIGTERM)
	triggered := time.Now()
	h.Must(h.Trigger(id))
	h.Must(h.AwaitEnd(h.Ctx, int(task.Pid())))
	h.Up()

	exit := h.Wait(task)
	assert.EqualValues(h.T, 42, exit.Code)
	assert.WithinRange(h.T, exit.At, triggered, time.Now())
	assert.Equal(h.T, exit, h.Delete(task))
	assert.Equal(h.T, exit, h.recorded(id))
	return exit
}

// recorded returns the exit that the installed sandboxctl finds in the ledger.
func (h host) recorded(id string) harness.Exit {
	h.T.Helper()
	var record struct {
		Code          uint32    `json:"exit_code"`
		At            time.Time `json:"exited_at"`
		Authoritative bool      `json:"authoritative"`
	}
	h.Must(json.Unmarshal([]byte(h.Output("sandboxctl", "exits", "--json", id)), &record))
	assert.True(h.T, record.Authoritative)
	return harness.NewExit(record.Code, record.At)
}

type server struct {
	Pid     int    `json:"pid"`
	Version string `json:"version"`
}

func (h host) server() server {
	h.T.Helper()
	var status struct {
		Server server `json:"server"`
	}
	h.Must(json.Unmarshal([]byte(h.Output("sandboxctl", "status", "--json")), &status))
	return status.Server
}

// run runs a program on the machine itself, and returns its output.
func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	// Keep the variables of the make that runs the tests from one that they run.
	cmd.Env = append(cmd.Environ(), "MAKEFLAGS=")
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", cmd, stdout, &stderr)
	return strings.TrimSpace(string(stdout))
}

func checkout(t *testing.T) string {
	t.Helper()
	return run(t, ".", "git", "rev-parse", "--show-toplevel")
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}
