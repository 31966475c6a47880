package rendezvous

import (
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Refusals returns the path of the file in which package refusal counts one cause.
// It lies apart from the servers' directories, which come and go, and may be what is at fault.
func Refusals(address, cause string) string { return filepath.Join(address+".refused", cause) }

// OpenRefusals opens that file of this directory's containerd for appending, and creates it if need be.
func (d Dir) OpenRefusals(cause string) (*os.File, error) {
	address, named := strings.CutSuffix(d.parent(), rootSuffix)
	if !named {
		return nil, os.ErrInvalid
	}
	path := Refusals(address, cause)
	_ = os.Mkdir(filepath.Dir(path), 0o700) // If it is missing, the next call says so.
	dir, err := openOwnDir(unix.AT_FDCWD, filepath.Dir(path), filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return openOwn(int(dir.Fd()), cause, path, unix.O_WRONLY|unix.O_APPEND|unix.O_CREAT|unix.O_NONBLOCK, unix.S_IFREG)
}
