//go:build compat

package compat

import (
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// examples returns the code blocks of one language in the Kubernetes page.
func examples(t *testing.T, language string) []string {
	t.Helper()
	return examplesOf(t, "kubernetes.md", language)
}

type documentedSetUp struct{ version3, version2, asDefault, handler string }

func documented(t *testing.T) documentedSetUp {
	t.Helper()
	configs, classes := examples(t, "toml"), examples(t, "yaml")
	require.Len(t, configs, 3, "each example needs a test")
	require.Len(t, classes, 1)
	for i := range configs {
		// The tests' nodes have the shim elsewhere, and no systemd.
		configs[i] = strings.NewReplacer("/usr/local/bin", harness.ShimDir(), "SystemdCgroup = true", "SystemdCgroup = false").Replace(configs[i])
	}
	handler := regexp.MustCompile(`(?m)^handler: (\S+)$`).FindStringSubmatch(classes[0])
	require.NotNil(t, handler, "the RuntimeClass names no handler")
	return documentedSetUp{configs[0], configs[1], configs[2], handler[1]}
}

// shimOf runs a container in the pod, and returns the name of its shim. CRI gives both the same type, so the ledger tells.
func (n criNode) shimOf(p pod, name string) string {
	n.T.Helper()
	id := n.start(p, name, "exit 3")
	assert.Equal(n.T, 3, n.awaitExit(id).Status.ExitCode)
	runs, err := n.Records(id)
	n.Must(err)
	if len(runs) == 0 {
		return harness.StockRuntime
	}
	return version.RuntimeName
}

func TestDocumentedRuntimeClass(t *testing.T) {
	t.Parallel()
	docs := documented(t)
	for name, tc := range map[string]struct{ daemon, config string }{
		"version 3 on 2.4": {current, docs.version3},
		"version 3 on 2.0": {v20, docs.version3},
		"version 2 on 2.4": {current, docs.version2},
		"version 2 on 1.7": {v17, docs.version2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			require.True(t, strings.HasPrefix(tc.config, "version = "+strings.Fields(name)[1]))
			n := startCRINode(t, tc.daemon, tc.config)
			assert.Equal(t, version.RuntimeName, n.shimOf(n.runPod("classed", docs.handler), "classed"))
			if tc.daemon == current { // the stock shim at hand refuses older daemons
				assert.Equal(t, harness.StockRuntime, n.shimOf(n.runPod("plain", ""), "plain"))
			}
		})
	}
}

func TestDocumentedMoveOverAndBack(t *testing.T) {
	t.Parallel()
	docs := documented(t)
	n := startCRINode(t, current, "version = 3")
	reconfigure := func(config string) {
		n.Down(syscall.SIGTERM)
		n.configure(config)
		n.up()
	}
	before := n.runPod("before", "")
	stock := n.start(before, "stock", "await go exit 1")

	reconfigure(docs.asDefault)
	over := n.runPod("over", "")
	ours := n.start(over, "ours", "await go exit 2")
	assert.Equal(t, version.RuntimeName, n.shimOf(over, "new-in-over"))
	assert.Equal(t, harness.StockRuntime, n.shimOf(before, "new-in-before"))

	reconfigure(docs.version3)
	assert.Equal(t, harness.StockRuntime, n.shimOf(n.runPod("back", ""), "new-in-back"))
	assert.Equal(t, version.RuntimeName, n.shimOf(over, "late-in-over"))
	n.Must(n.Trigger("go"))
	assert.Equal(t, 1, n.awaitExit(stock).Status.ExitCode)
	assert.Equal(t, 2, n.awaitExit(ours).Status.ExitCode)
}

// Each daemon encodes the table with its own TOML library.
func TestCRIOptionsTableOfOurOwnType(t *testing.T) {
	t.Parallel()
	for _, daemon := range []string{current, v17} {
		t.Run(daemon, func(t *testing.T) {
			t.Parallel()
			n := startCRINode(t, daemon, `version = 2
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "sandbox"
runtimes.sandbox.runtime_type = "`+version.RuntimeName+`"
runtimes.sandbox.options = {Root = "/run/table", CriuPath = "", IoUid = 0, SystemdCgroup = false}`)
			p := n.runPod("pod", "")
			assert.DirExists(t, n.HostPath("/run/table/k8s.io/"+p.id))
			assert.Equal(t, version.RuntimeName, n.shimOf(p, "member"))
		})
	}
}
