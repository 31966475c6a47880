package ledgerstore

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

func TestOrderHoldsWhenTheLedgerMovesWhileTheClockIsBehind(t *testing.T) {
	home := New(t.TempDir())
	last := inBoot(t, 1<<40, time.Hour, -day, 0)
	ledgertest.Put(t, string(home.dir), last)
	require.NoError(t, os.Mkdir(home.boots, 0o700))
	require.NoError(t, os.Symlink("1099511627776", filepath.Join(home.boots, last.BootID)))

	first, second := t.TempDir(), t.TempDir()
	for i, dir := range []string{first, second, string(home.dir), first} {
		r := ledgertest.Exited(t, "job", uint32(i+1), time.Now())
		r.CreatedUptime = time.Duration(i+1) * time.Second
		mustFinish(t, NewUnder(string(home.dir), dir), r)
		require.NoError(t, Redirect(string(home.dir), dir))
	}
	assert.Equal(t, []uint32{0, 1, 2, 3, 4}, codes(t, home))
}
