package bundle

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPodOwner(t *testing.T) {
	now, long := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC), strings.Repeat("long", 13)
	scheduled := fmt.Sprint("backup-", now.Unix()/60-1)
	for _, c := range []struct{ pod, label, value, want string }{
		{"report-x7k2p", "batch.kubernetes.io/job-name", "report", "report"},
		{"report-3-x7k2p", "job-name", "report", "report"},
		{scheduled + "-x7k2p", "job-name", scheduled, "backup"},
		{"migrate-20260301-x7k2p", "job-name", "migrate-20260301", "migrate-20260301"},
		{"my-db-12", "statefulset.kubernetes.io/pod-name", "my-db-12", "my-db"},
		{"my-web-7d9c8b6f54-x7k2p", "pod-template-hash", "7d9c8b6f54", "my-web"},
		{long + "-7d9c8x7k2p", "pod-template-hash", "7d9c8b6f54", long},
		{"copy", "pod-template-hash", "7d9c8b6f54", ""},
		{"node-agent-x7k2p", "pod-template-generation", "3", "node-agent"},
		{"web-https", "app", "web", ""},
	} {
		assert.Equal(t, c.want, PodOwner(c.pod, map[string]string{c.label: c.value}, now), c.pod)
	}
}
