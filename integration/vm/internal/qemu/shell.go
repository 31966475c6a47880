package qemu

import (
	"fmt"
	"io"
	"strings"
	"time"
)

// marker ends a script's stdout, and then its stderr, on the shell's channel.
const marker = "\x1eend-of-stream"

// ScriptError is the failure of a script that ran to its end.
type ScriptError struct {
	Status string
	Stderr string
}

func (e *ScriptError) Error() string {
	return fmt.Sprintf("exit status %s: %s", e.Status, e.Stderr)
}

// Start runs a script as root under `sh -eu`. Read its output with ReadLine, or
// with Wait, which must come before the next script.
func (g *Guest) Start(script string, timeout time.Duration) error {
	if err := g.shell.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	_, err := fmt.Fprintf(g.shell,
		`sh -euc %s </dev/null 2>/run/stderr; status=$?; echo %[2]s; cat /run/stderr; echo %[2]s$status`+"\n",
		Quote(script), marker)
	return err
}

// ReadLine returns the next line that the script prints. If the script ends
// first, it returns the script's failure, or io.EOF.
func (g *Guest) ReadLine() (string, error) {
	line, err := g.replies.ReadString('\n')
	if err != nil {
		return "", fmt.Errorf("read from the guest: %w", err)
	}
	if strings.Contains(line, marker) {
		if err := g.result(); err != nil {
			return "", err
		}
		return "", io.EOF
	}
	return line, nil
}

// Wait copies the script's output to stdout until it ends.
func (g *Guest) Wait(stdout io.Writer) error {
	if _, err := g.copyStream(stdout); err != nil {
		return err
	}
	return g.result()
}

func (g *Guest) result() error {
	var stderr strings.Builder
	status, err := g.copyStream(&stderr)
	if err == nil && status != "0" {
		return &ScriptError{Status: status, Stderr: stderr.String()}
	}
	return err
}

// copyStream copies up to the next marker, and returns the rest of its line.
func (g *Guest) copyStream(w io.Writer) (string, error) {
	for {
		line, err := g.replies.ReadString('\n')
		if err != nil {
			return "", fmt.Errorf("read from the guest: %w", err)
		}
		text, rest, ended := strings.Cut(line, marker)
		if _, err := io.WriteString(w, text); err != nil || ended {
			return strings.TrimSpace(rest), err
		}
	}
}

// Quote makes s one word for the shell.
func Quote(s string) string {
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
