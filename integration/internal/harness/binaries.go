package harness

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// StockRuntime names containerd's own shim.
const StockRuntime = "io.containerd.runc.v2"

// Runtime is the runtime name that containers get unless they ask for another.
func Runtime() string { return cmp.Or(os.Getenv("SANDBOX_TEST_RUNTIME"), version.RuntimeName) }

// ToolsDir holds containerd, ctr, the stock shim and runc.
func ToolsDir() string { return directory("SANDBOX_TEST_TOOLS_DIR", ".tools/bin") }

// ShimDir holds the product under test.
func ShimDir() string { return directory("SANDBOX_TEST_SHIM_DIR", "bin/test") }

// Workload is the path of the test image's program, which also runs outside containers.
func Workload() string { return helper("workload") }

func helper(name string) string { return filepath.Join(helperDir(), name) }

func helperDir() string { return directory("SANDBOX_TEST_HELPER_DIR", "bin/test") }

// Scaled stretches a time limit by SANDBOX_TEST_SLOWDOWN.
func Scaled(limit time.Duration) time.Duration {
	factor, _ := strconv.Atoi(os.Getenv("SANDBOX_TEST_SLOWDOWN"))
	return limit * time.Duration(max(factor, 1))
}

// Patience is how long to wait for something that must happen. Only a failure takes that long.
func Patience() time.Duration { return Scaled(time.Minute) }

func directory(variable, inCheckout string) string {
	cwd, _ := os.Getwd()
	if dir := os.Getenv(variable); filepath.IsAbs(dir) {
		return dir
	} else if dir != "" {
		return filepath.Join(cwd, dir)
	}
	for dir := cwd; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return filepath.Join(dir, inCheckout)
		}
	}
	return filepath.Join(cwd, inCheckout)
}

// OCIRuntime is the path of the program that a node knows as runc.
func OCIRuntime() (string, error) {
	name := os.Getenv("SANDBOX_TEST_OCI_RUNTIME")
	if name == "" {
		return filepath.Join(ToolsDir(), "runc"), nil
	}
	for _, candidate := range []string{filepath.Join(ToolsDir(), name), name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", fmt.Errorf("SANDBOX_TEST_OCI_RUNTIME names %s, which is neither in %s nor on PATH: install it", name, ToolsDir())
}

func checkPrerequisites(programs ...string) error {
	for _, path := range programs {
		if _, err := exec.LookPath(path); err != nil {
			return fmt.Errorf(`%w: run "make test-binaries"`, err)
		}
	}
	return nil
}

// Install copies a program into place by rename, as a package manager does.
func Install(source, target string) error {
	in, err := os.Open(source)
	if err != nil {
		return err
	}
	defer in.Close()
	return installFrom(in, target)
}

// InstallScript installs a shell script in the same way.
func InstallScript(script, target string) error {
	return installFrom(strings.NewReader("#!/bin/sh\n"+script+"\n"), target)
}

func installFrom(content io.Reader, target string) error {
	// A child forked meanwhile would hold the file open for writing, and running it would fail with ETXTBSY.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	out, err := os.OpenFile(target+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, content)
	if err := errors.Join(err, out.Close()); err != nil {
		return err
	}
	return os.Rename(out.Name(), target)
}
