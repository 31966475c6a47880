// Package refusal counts the Creates that the shim has refused, by cause.
//
// The start command, a keeper or the server may refuse one, and the fault may be what keeps
// the others from running. So the counts are files that need no process: one for each
// cause, beside containerd's socket, whose size is the count.
package refusal

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
)

// A Cause is the value of a metric's label. docs/metrics.md describes them.
type Cause string

// The causes.
const (
	Settings  Cause = "settings"
	Options   Cause = "options"
	Spec      Cause = "spec"
	Keeper    Cause = "keeper"
	Server    Cause = "server"
	Runtime   Cause = "runtime"
	Pause     Cause = "pause"
	Container Cause = "container"
)

// Causes returns them all.
func Causes() []Cause {
	return []Cause{Settings, Options, Spec, Keeper, Server, Runtime, Pause, Container}
}

type caused struct {
	error
	cause Cause
}

func (e caused) Unwrap() error       { return e.error }
func (e caused) RefusalCause() Cause { return e.cause }

// Wrap returns err with the same text, and with this cause. It returns nil for nil.
func (c Cause) Wrap(err error) error {
	if err == nil {
		return nil
	}
	return caused{err, c}
}

// CauseOf returns the cause that an error has been given, or nothing.
func CauseOf(err error) Cause {
	if e, ok := errors.AsType[interface {
		error
		RefusalCause() Cause
	}](err); ok {
		return e.RefusalCause()
	}
	return ""
}

// Count adds a refusal. It takes no lock and reports no error, since its caller has one to report already.
func Count(dir rendezvous.Dir, cause Cause) {
	file, err := dir.OpenRefusals(string(cause))
	if err != nil {
		return
	}
	defer file.Close()
	_, _ = file.Write([]byte{0})
	// Only the size matters, so the space is given back.
	if size, err := file.Seek(0, io.SeekCurrent); err == nil {
		_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size)
	}
}

// Counted returns the number of refusals under the containerd that has this address.
func Counted(address string, cause Cause) (int64, error) {
	info, err := os.Lstat(rendezvous.Refusals(address, string(cause)))
	if errors.Is(err, os.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	return info.Size(), nil
}
