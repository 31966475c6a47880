package ledgerfile

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLongestRecordFits(t *testing.T) {
	long, at := strings.Repeat("\x01", 5000), time.Date(2026, 3, 1, 12, 0, 0, 123456789, time.UTC)
	r := Record{
		Namespace: "default", ID: "job", RunID: strings.Repeat("a", runIDSize), Name: long, Bundle: long, BootID: long,
		Pid: math.MaxUint32, CreatedAt: at, StartedAt: at, ExitedAt: at, ExitCode: new(uint32(math.MaxUint32)), Signal: 64,
		OOMKills: math.MaxUint64, CPUTime: math.MinInt64, PeakMemory: math.MaxUint64, Source: SourceShimLost,
		Identity: Identity{long, long, long, long, new(uint32(math.MaxUint32)), long, true, long},
		Stop:     StopEscalated, StopSignal: 64, DuringOutage: true, StartError: long,
	}
	data, err := Encode(r)
	require.NoError(t, err)
	f, err := Decode(KeyOf(r), data)
	require.NoError(t, err)
	assert.Equal(t, []any{r.Clipped(), r.Stop, 64, true, long[:maxError]}, []any{f.Identity, f.Stop, f.StopSignal, f.DuringOutage, f.StartError})
}
