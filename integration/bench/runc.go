package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"time"

	containerd "github.com/containerd/containerd/v2/client"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The bundles of a bareRuntime. Each has a container of the same name.
const (
	shortBundle = "bare-short"
	idleBundle  = "bare-idle"
)

// A bareRuntime runs runc from a shell that stays in the node, so that entering the node is not timed.
type bareRuntime struct {
	dir      string
	shell    *harness.Cmd
	commands io.WriteCloser
	statuses *bufio.Reader
}

// bareRuntime starts the shell and the idle container at its first call.
func (s *subject) bareRuntime(ctx context.Context) (r *bareRuntime, err error) {
	if s.bare != nil {
		return s.bare, nil
	}
	process, err := json.Marshal(harness.ProcessSpec("exit 0"))
	if err := errors.Join(err,
		s.makeBundle(ctx, shortBundle, "exit 0"),
		s.makeBundle(ctx, idleBundle, "pause"),
		os.WriteFile(filepath.Join(s.Dir, idleBundle, "process.json"), process, 0o644),
	); err != nil {
		return nil, err
	}
	r = &bareRuntime{dir: s.Dir, shell: s.Command(ctx, "sh")}
	if r.commands, err = r.shell.StdinPipe(); err != nil {
		return nil, err
	}
	statuses, err := r.shell.StdoutPipe()
	if err != nil {
		return nil, err
	}
	r.statuses = bufio.NewReader(statuses)
	if err := r.shell.Start(); err != nil {
		return nil, err
	}
	s.bare = r
	_, err = r.runc(idleBundle, "run --detach")
	return r, err
}

// makeBundle uses the spec that containerd would give a task.
func (s *subject) makeBundle(ctx context.Context, name, steps string) error {
	container, err := s.newContainer(ctx, steps)
	if err != nil {
		return err
	}
	spec, err := container.Spec(ctx)
	if err != nil {
		return err
	}
	config, err := json.Marshal(spec)
	bundle := filepath.Join(s.Dir, name)
	return errors.Join(err,
		container.Delete(ctx, containerd.WithSnapshotCleanup),
		os.MkdirAll(filepath.Join(bundle, "rootfs"), 0o755),
		harness.Install(harness.Workload(), filepath.Join(bundle, "rootfs", "workload")),
		os.WriteFile(filepath.Join(bundle, "config.json"), config, 0o644),
	)
}

func (r *bareRuntime) close() {
	_ = r.commands.Close()
	_ = r.shell.Wait()
}

// runc times a command on the container of a bundle.
func (r *bareRuntime) runc(name, command string) (time.Duration, error) {
	bundle, began := filepath.Join(r.dir, name), time.Now()
	if _, err := fmt.Fprintf(r.commands, "cd '%s' && runc --log log %s %s </dev/null >/dev/null 2>&1; echo $?\n", bundle, command, name); err != nil {
		return 0, err
	}
	if status, err := r.statuses.ReadString('\n'); status != "0\n" {
		log, _ := os.ReadFile(filepath.Join(bundle, "log"))
		return 0, errors.Join(fmt.Errorf("runc %s failed: %s", command, log), err)
	}
	return time.Since(began), nil
}

// bareLifecycle adds up runc's three calls. The process's own run is left out.
func (s *subject) bareLifecycle(ctx context.Context) (float64, error) {
	bare, err := s.bareRuntime(ctx)
	if err != nil {
		return 0, err
	}
	creating, err := bare.runc(shortBundle, "create --pid-file pid")
	if err != nil {
		return 0, err
	}
	starting, err := bare.runc(shortBundle, "start")
	if err != nil {
		return 0, err
	}
	content, readErr := os.ReadFile(filepath.Join(s.Dir, shortBundle, "pid"))
	pid, err := strconv.Atoi(string(content))
	if err := errors.Join(readErr, err, s.AwaitEnd(ctx, pid)); err != nil {
		return 0, err
	}
	deleting, err := bare.runc(shortBundle, "delete")
	return milliseconds(creating + starting + deleting), err
}

// bareExec includes the process's run, for which runc waits.
func (s *subject) bareExec(ctx context.Context) (float64, error) {
	bare, err := s.bareRuntime(ctx)
	if err != nil {
		return 0, err
	}
	took, err := bare.runc(idleBundle, "exec --process process.json")
	return milliseconds(took), err
}
