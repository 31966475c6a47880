package differential

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// streams are the client's ends of a process's stdio.
type streams struct {
	dir string
	// These are the names that the shim gets.
	stdinPath, stdoutPath, stderrPath string

	stdin          *os.File
	stdout, stderr output
}

// An output is a FIFO or a log file, which is read only when the test looks at it.
type output struct {
	file    *os.File
	content []byte
	// open says that a FIFO had a writer at the last look.
	open bool
}

func newStreams(parent string, kind stdio) (_ *streams, err error) {
	s := &streams{}
	if s.dir, err = os.MkdirTemp(parent, ""); err != nil {
		return nil, err
	}
	fifo := func(name string, flag int) (string, *os.File) {
		path := filepath.Join(s.dir, name)
		made := unix.Mkfifo(path, 0o600)
		file, opened := os.OpenFile(path, flag|unix.O_NONBLOCK, 0)
		err = errors.Join(err, made, opened)
		return path, file
	}
	if kind.hasStdin() {
		s.stdinPath, s.stdin = fifo("stdin", os.O_RDWR)
		s.stdoutPath, s.stdout.file = fifo("stdout", os.O_RDONLY)
	}
	switch kind {
	case fifos:
		s.stderrPath, s.stderr.file = fifo("stderr", os.O_RDONLY)
	case logFile:
		path := filepath.Join(s.dir, "log")
		s.stdoutPath, s.stderrPath = "file://"+path, "file://"+path
		s.stdout.file, err = os.Create(path)
	}
	return s, err
}

func (s *streams) close() {
	for _, file := range []*os.File{s.stdin, s.stdout.file, s.stderr.file} {
		_ = file.Close()
	}
	_ = os.RemoveAll(s.dir)
}

// read takes what has arrived, without waiting for more.
func (o *output) read() {
	if o.file == nil {
		return
	}
	var buffer [4096]byte
	for {
		n, err := unix.Read(int(o.file.Fd()), buffer[:])
		if n <= 0 {
			o.open = err != nil
			return
		}
		o.content = append(o.content, buffer[:n]...)
	}
}

// has reports whether the text has arrived, or has nowhere to arrive.
func (o *output) has(text string) bool {
	return o.file == nil || bytes.Contains(o.content, []byte(text))
}

func (o *output) String() string {
	if len(o.content) > 200 {
		return fmt.Sprintf("%d bytes with digest %.4x", len(o.content), sha256.Sum256(o.content))
	}
	return fmt.Sprintf("%q", o.content)
}
