//go:build kubernetes

package kubernetes

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

func TestCausesUnderTheKubelet(t *testing.T) {
	t.Parallel()
	c := kubenode.New(t, kubenode.Options{})
	neverAlive := object{"tcpSocket": object{"host": "127.0.0.1", "port": 1}, "initialDelaySeconds": 3, "periodSeconds": 1, "failureThreshold": 1}
	c.Create(
		c.Pod("probed", c.Container("app", "trap TERM 0 pause").With("livenessProbe", neverAlive)).With("spec.restartPolicy", "Always"),
		c.Pod("deleted", c.Container("app", "trap TERM 143 mark deleted pause")).With("spec.restartPolicy", "Always"),
		c.Job(c.Pod("report", c.Container("main", "exit 3"))).With("spec.backoffLimit", 1),
	)
	c.AwaitMark("deleted")
	c.Must(c.Call(http.MethodDelete, kubenode.Pods+"/deleted", nil, nil))
	c.AwaitJob("report")
	exits := func(args ...string) string { return c.Output("sandboxctl", append([]string{"exits"}, args...)...) }
	c.Eventually("one pod has restarted its container, and the other is gone", func() bool {
		return strings.Contains(exits("--pod", "probed"), "stopped and restarted") && strings.Contains(exits("--pod", "deleted", "--all"), "(pause)")
	})
	assert.Empty(t, exits("--pod", "deleted", "--failed", "-q"))
	summary := exits("--summary")
	assert.Regexp(t, `\ndefault/report/main +2 +2 `, summary)
	assert.Regexp(t, `\ndefault/probed/app +\d+ +[1-9]`, summary)
	assert.Regexp(t, `\ndefault/deleted/app +1 +0 .* 143 +stopped\n`, summary)
}
