// Package ledger reads the history that the sandbox shim keeps: one record for
// each run of a task, which outlives the task, containerd and a reboot.
//
// Reading needs no daemon, takes no lock, and is safe while the shim writes. The
// ledger belongs to the user that containerd runs as.
package ledger

import (
	"fmt"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Ledger reads a ledger directory and those that it points to. It holds nothing
// open, sees records written after it was opened, and is safe for concurrent use.
type Ledger struct{ dir ledgerfile.Dir }

// Open returns the ledger in dir, which must exist.
func Open(dir string) (*Ledger, error) {
	if err := ledgerfile.CheckDir(dir); err != nil {
		return nil, fmt.Errorf("open ledger: %w", err)
	}
	return &Ledger{dir: ledgerfile.Dir(dir)}, nil
}

// OpenRoot returns the ledger of the containerd whose root directory is given,
// wherever the shim's settings put it. It is empty until the shim has run a task.
// The ledger's own directory may be given in place of the root.
func OpenRoot(containerdRoot string) (*Ledger, error) {
	dir, err := ledgerfile.Under(containerdRoot)
	if err != nil {
		return nil, err
	}
	return &Ledger{dir: dir}, nil
}

// Usage is the size of a ledger.
type Usage struct {
	// Dirs are the ledger's directories that exist.
	Dirs []string
	// Runs counts the records, readable or not, apart from those that were set aside.
	Runs int
	// Bytes is the disk space that those records take.
	Bytes int64
	// SetAside counts the damaged records that are kept for inspection.
	SetAside int
}

// Usage measures the ledger without reading its records. To check them, list them.
func (l *Ledger) Usage() (Usage, error) {
	places, err := l.dir.Places()
	if err != nil {
		return Usage{}, fmt.Errorf("measure ledger: %w", err)
	}
	var u Usage
	for _, dir := range places {
		if err := u.add(dir); err != nil {
			return Usage{}, fmt.Errorf("measure ledger: %w", err)
		}
	}
	return u, nil
}

func (u *Usage) add(dir ledgerfile.Dir) error {
	keys, err := dir.RunsWithPrefix("", "")
	if err != nil {
		return err
	}
	aside, err := ledgerfile.Entries(dir.Damaged())
	if err != nil {
		return err
	}
	u.Dirs = append(u.Dirs, string(dir))
	u.Runs += len(keys)
	u.Bytes += dir.DiskSpace(keys)
	u.SetAside += len(aside)
	return nil
}
