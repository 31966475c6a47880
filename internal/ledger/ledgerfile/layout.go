package ledgerfile

import (
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/pkg/identifiers"

	shimversion "github.com/sandboxshim/sandboxshim/internal/build/version"
)

const (
	separator = "@"
	hexDigits = "0123456789abcdef"
	runIDSize = 32
)

// Key names a run.
type Key struct{ Namespace, ID, RunID string }

// KeyOf returns what a record's files are named after.
func KeyOf(r Record) Key { return Key{Namespace: r.Namespace, ID: r.ID, RunID: r.RunID} }

func (k Key) String() string { return k.Namespace + separator + k.ID + separator + k.RunID }

// Validate refuses a key that containerd would refuse, and so any that could
// name a path outside the ledger.
func (k Key) Validate() error {
	if err := ValidateNamespace(k.Namespace); err != nil {
		return err
	}
	if err := identifiers.Validate(k.ID); err != nil {
		return fmt.Errorf("invalid ID: %w", err)
	}
	if len(k.RunID) != runIDSize || strings.Trim(k.RunID, hexDigits) != "" {
		return fmt.Errorf("invalid run identity %q: want %d lower-case hex digits", k.RunID, runIDSize)
	}
	return nil
}

// ValidateNamespace is Validate for a namespace alone.
func ValidateNamespace(namespace string) error {
	if err := identifiers.Validate(namespace); err != nil {
		return fmt.Errorf("invalid namespace: %w", err)
	}
	return nil
}

// ParseKey reverses Key.String, and ignores any further fields.
func ParseKey(name string) (Key, bool) {
	fields := strings.Split(name, separator)
	if len(fields) < 3 {
		return Key{}, false
	}
	k := Key{Namespace: fields[0], ID: fields[1], RunID: fields[2]}
	return k, k.Validate() == nil
}

// Dir is a ledger directory. Its methods expect valid keys.
type Dir string

// DefaultDir returns the ledger's place under containerd's root.
func DefaultDir(containerdRoot string) Dir {
	return Dir(filepath.Join(containerdRoot, shimversion.RuntimeName))
}

// Under is DefaultDir for readers. The root must exist, or a mistyped one would pass for an empty ledger.
// The ledger's own directory may stand in for the root, since a container is often given no more.
func Under(containerdRoot string) (Dir, error) {
	if err := CheckDir(containerdRoot); err != nil {
		return "", fmt.Errorf("open ledger under containerd's root: %w", err)
	}
	if dir := Dir(containerdRoot); dir.isLedger() && !exists(string(DefaultDir(containerdRoot))) {
		return dir, nil
	}
	return DefaultDir(containerdRoot), nil
}

func (d Dir) isLedger() bool {
	return exists(d.Forgotten()) || exists(d.join("runs")) || exists(d.Elsewhere())
}

// CheckDir fails unless path is a directory.
func CheckDir(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a directory", path)
	}
	return err
}

func (d Dir) join(elements ...string) string {
	return filepath.Join(append([]string{string(d)}, elements...)...)
}

// Record returns the path of a run's record.
func (d Dir) Record(k Key) string {
	return d.join("runs", k.Namespace, tag(k.ID)[:1], k.ID+separator+k.RunID)
}

// Hold returns the path that exists while the run's task does.
func (d Dir) Hold(k Key) string { return d.join("held", k.String()) }

// NameLink returns the path by which a run is found from its container's name.
func (d Dir) NameLink(k Key, name string) string {
	t := tag(ClipName(name))
	return d.join("names", k.Namespace, t[:1], t+separator+k.ID+separator+k.RunID)
}

// Held returns the directory of holds.
func (d Dir) Held() string { return d.join("held") }

// Boots returns the directory that gives each boot its number.
func (d Dir) Boots() string { return d.join("boots") }

// Damaged returns the directory of records that were set aside.
func (d Dir) Damaged() string { return d.join("damaged") }

// Elsewhere returns the directory of pointers to other ledger directories.
func (d Dir) Elsewhere() string { return d.join("elsewhere") }

// StartFailures returns the directory for containers that failed to start. It has the layout of a ledger.
func (d Dir) StartFailures() Dir { return Dir(d.join("start-failures")) }

// Indexes returns the directory of the shards' indexes.
func (d Dir) Indexes() string { return d.join("index") }

// Forgotten returns the path of the file that says whose runs may have been removed.
func (d Dir) Forgotten() string { return d.join("forgotten") }

// Used returns the path, beside the ledger's default place, that outlasts the ledger's deletion.
func (d Dir) Used() string { return string(d) + ".used" }

// Temp returns the directory of files that are not yet records.
func (d Dir) Temp() string { return d.join("tmp") }

// Sweep returns the path of the notes from the last sweep.
func (d Dir) Sweep() string { return d.join("sweep") }

func tag(s string) string { return fmt.Sprintf("%08x", crc32.Checksum([]byte(s), castagnoli())) }
