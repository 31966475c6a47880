package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// barePipe gives the workload the largest pipe that Linux allows by default. One of the
// usual 64 KiB is no floor, because the shim gives a busy stream larger ones.
func (s *subject) barePipe(ctx context.Context) (float64, error) {
	path, err := s.payload()
	if err != nil {
		return 0, err
	}
	output, input, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer output.Close()
	_, sizeErr := unix.FcntlInt(input.Fd(), unix.F_SETPIPE_SZ, 1<<20)
	cmd := exec.CommandContext(ctx, harness.Workload(), "show", path)
	cmd.Stdout = input
	if err := errors.Join(sizeErr, cmd.Start(), input.Close()); err != nil {
		return 0, err
	}
	var reader stopwatch
	_, err = io.Copy(&reader, output)
	if err := errors.Join(err, cmd.Wait()); err != nil {
		return 0, err
	}
	return reader.result(s.outputMiB)
}

// bareFlush overwrites one sector and flushes it. The round that does not count allocates the sector.
func (s *subject) bareFlush(ctx context.Context) (float64, error) {
	f, err := os.OpenFile(filepath.Join(s.Dir, "sector"), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	return s.onBusyDisk(ctx, func() error {
		_, err := f.Write(make([]byte, 512))
		return errors.Join(err, unix.Fdatasync(int(f.Fd())))
	})
}

// bareGo returns a sampler of the PSS of an empty Go program, which runs once for each container and collects garbage so many times.
func bareGo(collections int) sampler {
	return func(s *subject, ctx context.Context) (float64, error) {
		var pids []int
		for range s.residents {
			cmd := exec.CommandContext(ctx, filepath.Join(filepath.Dir(harness.Workload()), "collector"), strconv.Itoa(collections))
			cmd.Env = []string{"GOMAXPROCS=1"}
			stdin, stdinErr := cmd.StdinPipe()
			stdout, stdoutErr := cmd.StdoutPipe()
			if err := errors.Join(stdinErr, stdoutErr, cmd.Start()); err != nil {
				return 0, err
			}
			defer func() { _, _ = stdin.Close(), cmd.Wait() }()
			if _, err := io.Copy(io.Discard, stdout); err != nil {
				return 0, err
			}
			pids = append(pids, cmd.Process.Pid)
		}
		return s.pssForEach(pids)
	}
}
