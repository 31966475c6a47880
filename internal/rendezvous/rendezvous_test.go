package rendezvous

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// No pid means that the server has left for good, so a handover must not show a gap.
func TestPidIsNeverAbsentBetweenAnnouncements(t *testing.T) {
	dir := Dir(t.TempDir())
	require.NoError(t, dir.Announce(1))
	var both errgroup.Group
	for _, step := range []func() error{
		func() error { return dir.Announce(2) },
		func() error { _, err := dir.Pid(); return err },
	} {
		both.Go(func() (err error) {
			for i := 0; i < 20000 && err == nil; i++ {
				err = step()
			}
			return err
		})
	}
	require.NoError(t, both.Wait())
}
