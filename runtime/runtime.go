// Package runtime is what the shim knows of the OCI runtime's command line and
// of a container's cgroup. The keeper runs the commands.
package runtime

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/internal/settings"
)

const (
	defaultBinary = "runc"
	defaultRoot   = "/run/containerd/runc"
)

// OCI is the OCI runtime of one container. It is stored with the task.
type OCI struct {
	Path          string `json:"path"`
	Root          string `json:"root"`
	SystemdCgroup bool   `json:"systemd_cgroup,omitempty"`
	NoPivotRoot   bool   `json:"no_pivot_root,omitempty"`
	NoNewKeyring  bool   `json:"no_new_keyring,omitempty"`
	CriuWorkPath  string `json:"criu_work_path,omitempty"`
	// Native says that the runtime is runc or crun itself. Their containers are
	// plain processes in a cgroup, which can be signalled and listed without them.
	Native bool `json:"native,omitempty"`
}

// Resolve finds the runtime that the options ask for, on searchPath if need be.
// cgroupsPath is from the container's spec.
func Resolve(options settings.Runtime, namespace, cgroupsPath, searchPath string) (OCI, error) {
	name, root := options.BinaryName, options.Root
	if name == "" {
		name = defaultBinary
	}
	if root == "" {
		root = defaultRoot
	}
	path, err := lookPath(name, searchPath)
	if err != nil {
		return OCI{}, fmt.Errorf("OCI runtime %q: %w", name, err)
	}
	base := filepath.Base(path)
	return OCI{
		Path:          path,
		Root:          filepath.Join(root, namespace),
		SystemdCgroup: usesSystemd(options, cgroupsPath),
		NoPivotRoot:   options.NoPivotRoot,
		NoNewKeyring:  options.NoNewKeyring,
		CriuWorkPath:  options.CriuWorkPath,
		Native:        (base == "runc" || base == "crun") && isCompiled(path),
	}, nil
}

// Locate returns the runtime's path, or else that of a program of the same name
// on searchPath: an upgrade may move it under a running container.
func (r OCI) Locate(searchPath string) (path string, found bool) {
	if _, err := os.Stat(r.Path); err == nil {
		return r.Path, true
	}
	path, err := lookPath(filepath.Base(r.Path), searchPath)
	return cmp.Or(path, r.Path), err == nil
}

// usesSystemd infers the driver from a slice:prefix:name path unless it is set,
// because nerdctl sends no options to a runtime that it does not know.
func usesSystemd(options settings.Runtime, cgroupsPath string) bool {
	if options.SystemdCgroup != nil {
		return *options.SystemdCgroup
	}
	if filepath.IsAbs(cgroupsPath) || strings.Count(cgroupsPath, ":") != 2 {
		return false
	}
	if options.FromRuncOptions {
		// The caller may have meant false, and certainly did if there is no systemd.
		_, err := os.Stat("/run/systemd/system")
		return err == nil
	}
	return true
}

// lookPath is exec.LookPath for another process's PATH.
func lookPath(name, searchPath string) (string, error) {
	if strings.Contains(name, "/") {
		return exec.LookPath(name)
	}
	for _, dir := range filepath.SplitList(searchPath) {
		if !filepath.IsAbs(dir) {
			continue
		}
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%w (%s)", exec.ErrNotFound, searchPath)
}

// isCompiled tells a program from a wrapper script of the same name.
func isCompiled(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	var magic [4]byte
	_, err = io.ReadFull(f, magic[:])
	return err == nil && string(magic[:]) == "\x7fELF"
}

// Failure describes a failed command by the runtime's own last error, which
// callers parse, or else by what it printed, or else by how it ended.
func Failure(verb string, log, output []byte, ending string) error {
	const maxQuoted = 4096
	cause := ending
	if logged := messages(log, output, "error", "fatal"); len(logged) > 0 {
		cause = logged[len(logged)-1]
	} else if output = bytes.TrimSpace(output); len(output) > 0 {
		cause += ": " + string(output[max(len(output)-maxQuoted, 0):])
	}
	err := errors.New("OCI runtime " + verb + " failed: " + cause)
	if (verb == "kill" || verb == "delete") && meansGone(verb, cause) {
		return errors.Join(err, errdefs.ErrNotFound)
	}
	return err
}

// Warnings returns the warnings in a command's log and output.
func Warnings(log, output []byte) []string { return messages(log, output, "warning") }

// Printed returns the JSON value in a command's output, without the lines that were logged around it.
func Printed(output []byte) []byte {
	for rest := output; len(rest) > 0; _, rest, _ = bytes.Cut(rest, []byte("\n")) {
		var value json.RawMessage
		if json.NewDecoder(bytes.NewReader(rest)).Decode(&value) == nil && bytes.ContainsAny(value[:1], "{[n") && parseEntry(value).Level == "" {
			return value
		}
	}
	return output
}

type logEntry struct{ Level, Msg string }

// parseEntry returns the zero entry for a line that is none.
func parseEntry(line []byte) (entry logEntry) {
	_ = json.Unmarshal(line, &entry)
	entry.Msg = strings.TrimSpace(entry.Msg)
	return entry
}

func messages(log, output []byte, levels ...string) (found []string) {
	for line := range bytes.Lines(slices.Concat(output, []byte("\n"), log)) {
		if entry := parseEntry(line); slices.Contains(levels, entry.Level) && entry.Msg != "" {
			found = append(found, entry.Msg)
		}
	}
	return found
}

// The words of runc, crun and runsc for a container that was removed, and for
// one that has ended. They have no exit code for either.
var (
	removed = []string{"does not exist", "/status`: no such file"}
	ended   = []string{"not running", "no such process", "already finished", "process not found"}
)

func meansGone(verb, cause string) bool {
	cause = strings.ToLower(cause)
	says := func(phrase string) bool { return strings.Contains(cause, phrase) }
	// When crun finds no status to delete, it goes on to the state directory.
	noDirectory := verb == "delete" && says("cannot open directory") && says("no such file")
	return noDirectory || slices.ContainsFunc(removed, says) || verb == "kill" && slices.ContainsFunc(ended, says)
}

// SaysNotPaused reports whether Resume has failed because the container is not frozen.
func SaysNotPaused(err error) bool { return err != nil && strings.Contains(err.Error(), "not paused") }

// SaysStillPaused reports whether Delete has failed because the runtime takes a frozen container to be running.
func SaysStillPaused(err error) bool {
	return err != nil && strings.Contains(err.Error(), "not stopped: paused")
}
