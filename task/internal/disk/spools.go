package disk

import (
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
)

var spoolSweep sync.Once

// removeStaleSpools removes the spools that a power cut has left, once for each worker and
// in the background. containerd may keep their directories until its next restart.
// A keeper locks the spools that it uses, and would lose nothing if one were removed.
func removeStaleSpools(containerdRoot string) {
	go spoolSweep.Do(func() {
		paths, _ := filepath.Glob(filepath.Join(containerdRoot, bundle.TaskPlugin, "*", "*", "spool-*"))
		for _, path := range paths {
			if f, err := os.Open(path); err == nil {
				if unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB) == nil {
					_ = os.Remove(path)
				}
				_ = f.Close()
			}
		}
	})
}
