// Nodeinit makes the private machine, or node, in which package shimtest runs containerd.
//
//	nodeinit supervise [BOOT_ID_FILE]   boot a node, print its init's host pid, and destroy it when stdin closes
//	nodeinit init NAME [BOOT_ID_FILE]   be the node's pid 1
//	nodeinit enter PID PROGRAM [ARG...] join the node whose init is PID, and execute PROGRAM
//	nodeinit freeze                     freeze the file system of descriptor 3, and thaw it when stdin closes
//
// The supervisor stays outside the node, so it cleans up even after a test binary that was killed.
package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Namespaces belong to a thread, and /proc/PID/ns shows those of the main one.
func init() { runtime.LockOSThread() }

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) >= 1 && args[0] == "supervise":
		err = supervise(args[1:])
	case len(args) >= 2 && args[0] == "init":
		err = runInit(args[1], args[2:])
	case len(args) >= 3 && args[0] == "enter":
		err = enter(args[1], args[2:])
	case len(args) == 1 && args[0] == "freeze":
		err = freeze()
	default:
		err = errors.New("only package shimtest runs this program")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "nodeinit:", err)
		os.Exit(125)
	}
}

func supervise(bootIDFile []string) (err error) {
	// Outlive whatever ends the test. Ignoring the signals instead would be inherited.
	signal.Notify(make(chan os.Signal, 1), unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGPIPE)

	name := "sandbox-test-" + strings.ToLower(rand.Text()[:8])
	groups, err := nodeCgroups(name)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, groups.remove()) }()
	if err := groups.create(); err != nil {
		return err
	}

	cmd := exec.Command("/proc/self/exe", append([]string{"init", name}, bootIDFile...)...)
	cmd.Args[0] = "nodeinit"
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		Pdeathsig:  unix.SIGKILL,
	}
	ready, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("create namespaces (this needs root with CAP_SYS_ADMIN): %w", err)
	}
	defer func() {
		groups.kill(cmd.Process)
		_ = cmd.Wait()
	}()
	if _, err := ready.Read(make([]byte, 1)); err != nil {
		return errors.New("the node's init failed")
	}
	fmt.Println(cmd.Process.Pid)
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func runInit(name string, bootIDFile []string) error {
	if os.Getpid() != 1 {
		return errors.New("init must be pid 1 of new namespaces")
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("cut mount propagation: %w", err)
	}
	if err := mount("proc", "/proc", "proc", 0, ""); err != nil {
		return err
	}
	if err := mount("tmpfs", "/run", "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	for _, file := range bootIDFile {
		if err := mount(file, "/proc/sys/kernel/random/boot_id", "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	groups, err := nodeCgroups(name)
	if err != nil {
		return err
	}
	if err := groups.becomeRoot(); err != nil {
		return err
	}
	// As under systemd. These are new peer groups, with no link to the host's.
	if err := mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
		return err
	}
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("bring up the loopback interface: %w", err)
	}

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGCHLD, unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	fmt.Println()
	for range signals {
		for {
			if pid, _ := unix.Wait4(-1, nil, unix.WNOHANG|unix.WALL, nil); pid <= 0 {
				break
			}
		}
	}
	return nil
}

// enter expects to be in the node's pid namespace already, since only a parent can arrange that.
func enter(initPid string, argv []string) error {
	proc := "/proc/" + initPid
	if err := joinDaemonCgroups(proc + "/root"); err != nil {
		return err
	}
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	// The mount namespace comes last, because it changes /proc.
	for _, kind := range []string{"cgroup", "net", "ipc", "uts", "mnt"} {
		fd, err := unix.Open(proc+"/ns/"+kind, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err == nil {
			err = unix.Setns(fd, 0)
		}
		if err != nil {
			return fmt.Errorf("join the node's %s namespace: %w", kind, err)
		}
	}
	if err := os.Chdir(dir); err != nil {
		return err
	}
	path, err := exec.LookPath(argv[0])
	if err != nil {
		return err
	}
	return fmt.Errorf("execute %s: %w", path, unix.Exec(path, argv, os.Environ()))
}

func mount(source, target, fstype string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, fstype, flags, data); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}
