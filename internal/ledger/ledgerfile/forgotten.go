package ledgerfile

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/v2/plugins"
)

// Forgotten says which containers may have had runs that a ledger no longer has. See the package comment.
type Forgotten [500]int64

const forgottenMagic = "sandboxshim-forgotten 1\n"

func (f *Forgotten) slot(namespace, id string) *int64 {
	return &f[crc32.Checksum([]byte(namespace+separator+id), castagnoli())%uint32(len(f))]
}

// Add covers the containers of an ID that were created by a time.
func (f *Forgotten) Add(namespace, id string, created time.Time) {
	slot := f.slot(namespace, id)
	*slot = max(*slot, created.UnixNano())
}

// AddAll covers every container that was created by a time. The zero time adds none.
func (f *Forgotten) AddAll(created time.Time) {
	if created.IsZero() {
		return
	}
	for i := range f {
		f[i] = max(f[i], created.UnixNano())
	}
}

// ForgottenUntil covers every container that was created by a time.
func ForgottenUntil(created time.Time) (f Forgotten) {
	f.AddAll(created)
	return f
}

// EarlierVersionsSweep returns the time of the last sweep if an earlier version made it, or else the
// zero time. Such a version may have been installed again, and removes runs without a trace.
func (d Dir) EarlierVersionsSweep() time.Time {
	data, _ := os.ReadFile(d.Sweep())
	line, _, _ := bytes.Cut(data, []byte("\n"))
	var notes struct {
		At      time.Time
		Forgets bool
	}
	if json.Unmarshal(line, &notes) != nil || notes.Forgets {
		return time.Time{}
	}
	return notes.At
}

// Encode returns the file, which always has the same size: the magic line, the slots and a CRC-32C.
func (f *Forgotten) Encode() []byte {
	data, _ := binary.Append([]byte(forgottenMagic), order, f[:]) // It has a fixed size.
	return order.AppendUint32(data, crc32.Checksum(data, castagnoli()))
}

// ReadForgotten reads the file of that name.
func (d Dir) ReadForgotten() (f Forgotten, _ error) {
	data := make([]byte, 2*binary.Size(f))
	var err error
	readUntilWhole(func() bool {
		var n int
		if n, err = readInto(data, d.Forgotten()); err != nil {
			return true
		}
		if _, _ = binary.Decode(data[len(forgottenMagic):], order, f[:]); !bytes.Equal(data[:n], f.Encode()) {
			err = ErrDamaged
		}
		return err == nil
	})
	if err != nil {
		return Forgotten{}, &fs.PathError{Op: "read", Path: d.Forgotten(), Err: err}
	}
	return f, nil
}

// ErrNoLedger means that a reader has been given the wrong directory.
var ErrNoLedger = errors.New("there is no ledger")

// Gap returns why a run of a container might be missing from this ledger and those that it points
// to, or nil if none that was ever written can be. Call it after the search for such runs.
func (d Dir) Gap(namespace, id string, containerCreatedAt time.Time) error {
	places, err := d.Places()
	if err != nil {
		return err
	}
	written := false
	for _, place := range places {
		// In this order, since the next sweep carries that time over into the file before it replaces the notes.
		untraced := place.EarlierVersionsSweep()
		forgotten, err := place.ReadForgotten()
		if errors.Is(err, fs.ErrNotExist) && !exists(place.join("runs")) {
			continue
		} else if err != nil {
			return fmt.Errorf("the ledger does not say which runs it has removed: %w", err)
		}
		forgotten.AddAll(untraced)
		if until := time.Unix(0, *forgotten.slot(namespace, id)); !containerCreatedAt.After(until) {
			return fmt.Errorf("the ledger %s may have lost its record to retention, damage or deletion, like any container's from before %s",
				place, until.Add(time.Second).UTC().Format(time.RFC3339))
		}
		written = true
	}
	missing := d.missingPlace()
	switch root := filepath.Dir(string(d)); {
	case written:
		return missing
	case missing != nil:
		return fmt.Errorf("%w: %w", ErrNoLedger, missing)
	case !d.inContainerdRoot():
		return fmt.Errorf("%w at %s, and %s is not containerd's root", ErrNoLedger, d, root)
	case exists(d.Used()):
		return fmt.Errorf("the ledger %s has been deleted", d)
	default:
		return nil // The shim has yet to run a task here.
	}
}

func (d Dir) inContainerdRoot() bool {
	return exists(filepath.Join(filepath.Dir(string(d)), string(plugins.MetadataPlugin)+".bolt"))
}

// CheckOwner returns an error that matches ErrNoLedger if d lies in the root
// of another containerd than the one whose introspection service gave this UUID.
func (d Dir) CheckOwner(uuid string) error {
	root := filepath.Dir(string(d))
	if !d.inContainerdRoot() {
		return nil
	}
	stored, err := os.ReadFile(filepath.Join(root, string(plugins.GRPCPlugin)+".introspection", "uuid"))
	if errors.Is(err, fs.ErrNotExist) || err == nil && string(stored) != uuid {
		return fmt.Errorf("%w of this containerd at %s: %s is the root of another", ErrNoLedger, d, root)
	}
	return err
}

// missingPlace names a pointer that leads nowhere.
func (d Dir) missingPlace() error {
	pointers, err := Entries(d.Elsewhere())
	for _, name := range pointers {
		pointer := filepath.Join(d.Elsewhere(), name)
		if target, _ := os.Readlink(pointer); !Dir(target).isLedger() {
			return fmt.Errorf("%s points to the ledger %s, which is missing: mount it, or remove the link if it is gone for good", pointer, target)
		}
	}
	return err
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
