package disk

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// A ledger that somebody has deleted is made again. One that has gone away with its mount must not be,
// because the new one would be hidden when the mount returns. To tell these apart, workers note
// each ledger's mount point in the server's directory, which outlasts them and the server.

var errUnmounted = errors.New("nothing is mounted there any more")

// mountNote is a line of that file. The last one for a ledger holds.
type mountNote struct{ Ledger, MountPoint string }

// NoteMount does for a task of an earlier version what Reserve does for a new one: it notes the mounts that its record needs.
type NoteMount struct{}

func (NoteMount) run(w *work) (Done, error) {
	return Done{}, errors.Join(w.noteMount(w.LedgerDir), w.redirect())
}

// findLedger fails if the task's ledger has been unmounted, unless the keeper can still reach it.
func (w *work) findLedger() error {
	_, err := w.checkMount(w.LedgerDir)
	if err != nil {
		if w.detachedLedger = w.pinnedLedger(); w.detachedLedger != "" {
			return nil
		}
	}
	return err
}

// pinnedLedger returns the way to the ledger through the keeper's descriptor, which outlasts a lazy unmount.
// That is the ledger or a directory above it, and the run's record shows which.
func (w *work) pinnedLedger() string {
	descriptors, _ := filepath.Glob(proc.Path(w.Keeper.Pid, "fd/*"))
	names, key := strings.Split(w.LedgerDir, "/"), ledgerfile.KeyOf(w.Record())
	for _, descriptor := range descriptors {
		for depth := range names {
			dir := filepath.Join(descriptor, filepath.Join(names[depth+1:]...))
			if _, err := os.Lstat(ledgerfile.Dir(dir).Record(key)); err == nil {
				return dir
			}
		}
	}
	return ""
}

func (w *work) mountNotes() string { return rendezvous.Dir(filepath.Dir(w.LockFile)).Mounts() }

// checkMount returns the mount point that is noted for a ledger, if any, and fails if it is one no longer.
func (w *work) checkMount(ledger string) (noted string, _ error) {
	if w.LockFile == "" {
		return "", nil
	}
	notes, _ := os.ReadFile(w.mountNotes())
	for line := range strings.Lines(string(notes)) {
		var note mountNote
		if json.Unmarshal([]byte(line), &note) == nil && note.Ledger == ledger {
			noted = note.MountPoint
		}
	}
	if noted == "" {
		return "", nil
	}
	mounted, err := mountinfo.Mounted(noted)
	if err == nil && !mounted || errors.Is(err, fs.ErrNotExist) {
		err = errUnmounted
	}
	if err != nil {
		return noted, fmt.Errorf("ledger %s is on the mount at %s: %w", ledger, noted, err)
	}
	return noted, nil
}

// noteMount is checkMount, and also notes the present mount point.
func (w *work) noteMount(ledger string) error {
	noted, err := w.checkMount(ledger)
	if err != nil || w.LockFile == "" || ledger == "" {
		return err
	}
	if present := mountPointOf(ledger); present != noted {
		// The records matter more than this guard, so they go on without it.
		if notes, err := os.OpenFile(w.mountNotes(), os.O_WRONLY|os.O_APPEND|os.O_CREATE|unix.O_NOFOLLOW, 0o600); err == nil {
			_ = json.NewEncoder(notes).Encode(mountNote{ledger, present})
			_ = notes.Close()
		}
	}
	return nil
}

// mountPointOf takes an absolute path, which need not exist.
func mountPointOf(path string) string {
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			path = resolved
			if mounted, _ := mountinfo.Mounted(path); mounted {
				break
			}
		}
	}
	return path
}
