// Package settings reads the node's settings file and a task's runtime
// options. docs/settings.md describes both.
//
// The shim links this package and starts once for every pod, so it does no
// work at init.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"
)

const (
	// EnvPath names the variable in containerd's environment that moves the
	// settings file.
	EnvPath = "SANDBOX_SHIM_CONFIG"
	// DefaultPath is where the settings file is unless EnvPath is set.
	DefaultPath = "/etc/containerd-shim-sandbox/config.toml"

	maxFileSize = 1 << 20
)

// Settings hold for every task on a node.
type Settings struct {
	// Runtime is what a task gets where its own options are silent.
	Runtime Runtime
	// LedgerDir is empty for the default place under containerd's root.
	LedgerDir     string
	LedgerMaxAge  time.Duration
	LedgerMaxRuns int
	// LedgerWait, if set, shortens the time for which a client is kept waiting for the ledger's disk.
	LedgerWait time.Duration
	// SpoolLimit is how many unread bytes are kept for one output stream.
	// SmallSpoolLimit is the same for a stream that CRI or dockerd reads. Only their defaults differ.
	SpoolLimit, SmallSpoolLimit int64
	// SpoolTotalLimit is how many are kept for all streams together.
	SpoolTotalLimit int64
	// SpoolMinFree is the free space that spools leave. Zero leaves the choice to MinFree.
	SpoolMinFree int64
}

// Runtime says how to run the OCI runtime. The fields mean what they mean in
// runc's options; an empty string is one that nobody set.
type Runtime struct {
	BinaryName    string
	Root          string
	ShimCgroup    string
	CriuImagePath string
	CriuWorkPath  string
	// SystemdCgroup is nil when nobody chose a cgroup driver.
	SystemdCgroup *bool
	NoPivotRoot   bool
	NoNewKeyring  bool
	IoUID         uint32
	IoGID         uint32
	// FromRuncOptions is set when the task's options came as runc's protobuf
	// type, in which false and unset look alike.
	FromRuncOptions bool
}

// Default returns the settings of a node that has no settings file.
func Default() Settings {
	return Settings{
		LedgerMaxAge:  30 * day,
		LedgerMaxRuns: 50_000,
		SpoolLimit:    64 << 20,
		// A backlog lands in a pod's log at once, and the kubelet evicts a pod whose logs exceed its storage limit.
		// dockerd gives its log driver 30 s for the backlog of a container that it has killed.
		SmallSpoolLimit: 4 << 20,
		SpoolTotalLimit: 1 << 30,
	}
}

// MinFree returns the free space that spools leave on a file system of this size.
func (s Settings) MinFree(size int64) int64 { return cmp.Or(s.SpoolMinFree, min(size/4, 1<<30)) }

// Load reads the settings file at path. An empty path means DefaultPath, which
// alone may be absent.
//
// With an error it returns the defaults, enough to go on serving tasks that
// exist. Do not apply their retention: the file may ask to keep more.
func Load(path string) (Settings, error) {
	if path == "" {
		return loadIfPresent(DefaultPath)
	}
	data, err := readFile(path)
	if err != nil {
		return Default(), fmt.Errorf("read settings: %w", err)
	}
	s, err := Parse(data)
	if err != nil {
		err = fmt.Errorf("settings file %s: %w", path, err)
	}
	return s, err
}

// Parse reads the content of a settings file. With an error it returns the defaults.
func Parse(data []byte) (Settings, error) {
	s := Default()
	if err := decode(data, s.keys()); err != nil {
		return Default(), err
	}
	return s, nil
}

func loadIfPresent(path string) (Settings, error) {
	// Lstat, because a dangling link is a mistake and not an absence.
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return Default(), nil
	}
	return Load(path)
}

// readFile is os.ReadFile, except that a path naming a FIFO, a device or a
// huge file can neither hang the server nor exhaust its memory.
func readFile(path string) ([]byte, error) {
	if path == os.DevNull {
		return nil, nil
	}
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, maxFileSize)
	}
	return data, nil
}
