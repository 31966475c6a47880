package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const (
	handler = "undertest"
	network = `{"cniVersion": "1.0.0", "name": "test", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true, "promiscMode": true,
   "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}`
	networkDir = "/run/net.d"
)

// criConfig makes the runtime under test CRI's default, with an options table if there are options.
func criConfig(options string) string {
	const cri = `plugins."io.containerd.grpc.v1.cri"`
	config := fmt.Sprintf(`
[%[1]s]
restrict_oom_score_adj = true # so that CAP_SYS_RESOURCE is not needed
[%[1]s.cni]
bin_dir = %[2]q
conf_dir = %[3]q
[%[1]s.containerd]
default_runtime_name = %[4]q
[%[1]s.containerd.runtimes.%[4]s]
runtime_type = %[5]q
`, cri, cniDir, networkDir, handler, harness.Runtime())
	if options != "" {
		config += fmt.Sprintf("[%s.containerd.runtimes.%s.options]\n%s\n", cri, handler, options)
	}
	return config
}

func runCritest(ctx context.Context, node *harness.Node, logs, focus string) ([]result, error) {
	if err := startCRI(ctx, node); err != nil {
		return nil, err
	}
	endpoint, report := "unix://"+node.Address(), filepath.Join(node.Dir, "report.json")
	suiteLog := filepath.Join(logs, "suite.log")
	runErr := runLogged(node.Command(ctx, "critest",
		"-runtime-endpoint", endpoint, "-image-endpoint", endpoint, "-runtime-handler", handler,
		"-nri-socket", "/var/run/nri/nri.sock",
		"-ginkgo.no-color", "-ginkgo.timeout", "14m", "-ginkgo.seed", "1", "-ginkgo.json-report", report,
		"-ginkgo.focus", cmp.Or(focus, "."),
		// This one needs the very bytes of a published image.
		"-ginkgo.skip", "public image with digest should be pulled",
	), suiteLog, suiteLog)

	daemonLog, err := os.ReadFile(node.ContainerdLog())
	err = errors.Join(err,
		os.WriteFile(filepath.Join(logs, "containerd.log"), daemonLog, 0o644),
		os.WriteFile(filepath.Join(logs, "server.log"), []byte(node.ServerLog()), 0o644),
	)
	results, parseErr := parseGinkgo(report)
	// critest exits 1 when a test fails, and judge decides whether it may.
	if slices.ContainsFunc(results, func(r result) bool { return r.outcome == fail }) {
		runErr = nil
	}
	return results, errors.Join(runErr, err, parseErr)
}

func startCRI(ctx context.Context, node *harness.Node) error {
	if err := os.Mkdir(node.HostPath(networkDir), 0o755); err != nil {
		return err
	}
	if err := replaceFile(node, networkDir+"/10-test.conflist", network); err != nil {
		return err
	}
	if err := node.StartContainerd(ctx); err != nil {
		return err
	}
	conn, err := node.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	return harness.Until(ctx, func() error {
		_, err := runtimeapi.NewRuntimeServiceClient(conn).Status(ctx, &runtimeapi.StatusRequest{})
		return err
	})
}

func parseGinkgo(report string) ([]result, error) {
	content, err := os.ReadFile(report)
	if err != nil {
		return nil, fmt.Errorf("critest wrote no report: %w", err)
	}
	var runs []struct {
		SpecReports []struct {
			ContainerHierarchyTexts           []string
			LeafNodeType, LeafNodeText, State string
			Failure                           struct{ Message string }
		}
	}
	if err := json.Unmarshal(content, &runs); err != nil {
		return nil, fmt.Errorf("critest's report: %w", err)
	}
	outcomes := map[string]outcome{"passed": pass, "skipped": skip, "pending": skip}
	var results []result
	for _, run := range runs {
		for _, spec := range run.SpecReports {
			r := result{
				name:    strings.Join(append(spec.ContainerHierarchyTexts, cmp.Or(spec.LeafNodeText, spec.LeafNodeType)), " "),
				outcome: cmp.Or(outcomes[spec.State], fail),
				reason:  strings.Join(strings.Fields(spec.Failure.Message), " "),
			}
			// Set-up and clean-up count only when they fail.
			if spec.LeafNodeType == "It" || r.outcome == fail {
				results = append(results, r)
			}
		}
	}
	return results, nil
}
