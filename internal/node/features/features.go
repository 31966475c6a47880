// Package features asks an OCI runtime what it can do.
package features

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go/features"
	"golang.org/x/sys/unix"
)

// limit is ample for a runtime that only prints a constant, even on a busy machine.
const limit = 10 * time.Second

// Of runs the features command of the runtime at path, which not every runtime has.
// It kills the runtime after ten seconds, and waits one more for it to die.
// searchPath becomes the runtime's PATH, since it may be a script that runs another.
func Of(ctx context.Context, path, searchPath string) (*features.Features, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, "features")
	cmd.Env = append(os.Environ(), "PATH="+searchPath)
	cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	cmd.WaitDelay = time.Second

	list, done := new(features.Features), make(chan error, 1)
	go func() {
		output, err := cmd.Output()
		if err == nil {
			err = json.Unmarshal(output, list)
		}
		done <- err
	}()
	var err error
	select {
	case err = <-done:
	case <-time.After(limit + cmd.WaitDelay):
		// Even SIGKILL does not end a process that is stuck on a hung file system.
		err = context.DeadlineExceeded
	}
	if err != nil {
		return nil, fmt.Errorf("%s features: %w", path, err)
	}
	return list, nil
}
