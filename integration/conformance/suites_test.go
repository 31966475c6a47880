package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestJudge(t *testing.T) {
	s := suites[2]
	s.tests = 2
	passing := result{"passes", pass, ""}
	const limit = `failed to get runtime v2 options: can't unmarshal type "runtimeoptions.v1.Options"`
	for name, tc := range map[string]struct {
		other result
		fault string
	}{
		"a skip that the host causes":  {result{"AppArmor works", skip, "AppArmor is disabled on this host"}, ""},
		"a skip that the shim causes":  {result{"UserNamespaces work", skip, "no runtime handler found which supports user namespaces"}, "unlike with the stock shim"},
		"a skip with no reason":        {result{"never reached", skip, ""}, "never reached"},
		"containerd's limit":           {result{"UserNamespaces work", fail, limit}, ""},
		"another failure of that test": {result{"UserNamespaces work", fail, "permission denied"}, "permission denied"},
	} {
		t.Run(name, func(t *testing.T) {
			faults := s.judge([]result{passing, tc.other}, true).faults
			if tc.fault == "" {
				assert.Empty(t, faults)
				return
			}
			require.Len(t, faults, 1)
			assert.Contains(t, faults[0], tc.fault)
		})
	}
	assert.Equal(t, []string{"only 1 of 2 tests have a result"}, s.judge([]result{passing}, true).faults)
	assert.Equal(t, []string{"no test passed"}, s.judge(nil, false).faults)
	assert.Equal(t, 1, suites[1].judge([]result{{"UserNamespaces work", fail, limit}}, false).failed, "without a table there is no such limit")
}

func TestParseGoTest(t *testing.T) {
	assert.Equal(t, []result{{"TestA", pass, ""}, {"TestB", fail, ""}, {"TestC", skip, ""}, {"TestD", fail, "it never ended"}}, parseGoTest(`=== RUN   TestA
output--- PASS: TestA (0.10s)
=== RUN   TestB
=== RUN   TestB/sub
--- FAIL: TestB (0.00s)
    --- PASS: TestB/sub (0.00s)
=== RUN   TestC
--- SKIP: TestC (0.00s)
=== RUN   TestD
panic: test timed out
`))
}

func TestParseGinkgo(t *testing.T) {
	report := filepath.Join(t.TempDir(), "report.json")
	require.NoError(t, os.WriteFile(report, []byte(`[{"SpecReports": [
		{"LeafNodeType": "BeforeSuite", "State": "passed"},
		{"LeafNodeType": "It", "ContainerHierarchyTexts": ["Pod"], "LeafNodeText": "runs", "State": "passed"},
		{"LeafNodeType": "It", "LeafNodeText": "hangs", "State": "timedout", "Failure": {"Message": "too\n  slow"}},
		{"LeafNodeType": "AfterSuite", "State": "panicked"}]}]`), 0o600))
	results, err := parseGinkgo(report)
	require.NoError(t, err)
	assert.Equal(t, []result{{"Pod runs", pass, ""}, {"hangs", fail, "too slow"}, {"AfterSuite", fail, ""}}, results)
}
