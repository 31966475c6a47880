package exitline

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

func TestALineReadsBackAsItsRun(t *testing.T) {
	r := ledgertest.Exited(t, "job", 143, time.Now())
	r.Identity = ledgerfile.Identity{PodNamespace: "shop", PodName: "db-0", ContainerName: "db", Owner: "db", Attempt: new(uint32(2))}
	r.Signal, r.Stop, r.StopSignal, r.Restarted, r.PeakMemory = 15, ledgerfile.StopRequested, 15, true, 1<<30
	text, err := json.Marshal(New(r))
	require.NoError(t, err)
	assert.Contains(t, string(text), `"reason":"restarted","failed":true,"why":"stopped and restarted"`)

	var line Line
	require.NoError(t, json.Unmarshal(text, &line))
	read, err := line.Record()
	require.NoError(t, err)
	assert.Equal(t, r, read)

	line.ExitCode = nil
	_, err = line.Record()
	require.ErrorContains(t, err, "no code")
}

func TestOwnerOfARecordThatHasNone(t *testing.T) {
	for pod, want := range map[string]string{"my-web-7d9c8b6f54-x7k2p": "my-web", "web-https": "", "db-0": "", "web-frontend-https": "", "7d9c8b6f54-x7k2p": ""} {
		assert.Equal(t, want, New(ledgerfile.Record{Identity: ledgerfile.Identity{PodName: pod}}).Owner, pod)
	}
}
