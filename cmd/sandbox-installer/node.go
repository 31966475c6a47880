package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

const (
	// releaseEnv tells a program on the node where it finds the image's files.
	releaseEnv = "SANDBOX_INSTALLER_RELEASE"
	nodePath   = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// These are the namespaces of pid 1 that a program may need.
var (
	nodeFiles = []string{"mnt"}
	// A restart command may start containerd as its child, which must get neither the pod's network nor its host name.
	wholeNode = []string{"net", "uts", "mnt"}
)

// /proc/PID/root is that of the main thread, which must therefore never be the one that enters the node.
func init() { runtime.LockOSThread() }

// runOnNode runs a program from beside this one in some namespaces of pid 1, and returns its exit code.
func runOnNode(ctx context.Context, namespaces []string, program string, args ...string) int {
	self, err := os.Executable()
	if err != nil {
		log.Print(err)
		return 1
	}
	release := fmt.Sprintf("/proc/%d/root%s", os.Getpid(), filepath.Dir(filepath.Dir(self)))
	cmd := exec.CommandContext(ctx, filepath.Join(release, "bin", program), args...)
	cmd.Env = append(os.Environ(), nodePath, releaseEnv+"="+release)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(unix.SIGTERM) }

	// A process with several threads cannot change its mount namespace, but one thread can, and its children inherit that.
	ended := make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine.
		if err := enterNode(namespaces); err != nil {
			ended <- fmt.Errorf("enter the node's namespaces, which takes a privileged container with hostPID: %w", err)
			return
		}
		ended <- cmd.Run()
	}()
	if err := <-ended; cmd.ProcessState == nil || !cmd.ProcessState.Exited() {
		log.Print(err)
		return 1
	}
	return cmd.ProcessState.ExitCode()
}

func enterNode(namespaces []string) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	for _, kind := range namespaces {
		namespace, err := os.Open("/proc/1/ns/" + kind)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(namespace.Fd()), 0), namespace.Close()); err != nil {
			return err
		}
	}
	return nil
}
