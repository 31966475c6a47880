// Package qemu boots the test guest under software emulation, runs shell
// scripts in it, and cuts its power. The guest has no network.
package qemu

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const bootTimeout = 5 * time.Minute

// Guest is a machine with a disk of its own, which outlasts its boots.
// It is not safe for concurrent use.
type Guest struct {
	kernel string
	dir    string

	// These are set while the power is on.
	qemu    *exec.Cmd
	shell   *os.File
	replies *bufio.Reader
}

// New returns a guest that is powered off. It keeps a copy of the disk image,
// and its console log, in dir.
func New(kernel, image, dir string) (*Guest, error) {
	g := &Guest{kernel: kernel, dir: dir}
	out, err := exec.Command("cp", "--sparse=always", "--reflink=auto", image, g.disk()).CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("copy the disk image: %w: %s", err, out)
	}
	return g, nil
}

func (g *Guest) disk() string    { return filepath.Join(g.dir, "disk.img") }
func (g *Guest) console() string { return filepath.Join(g.dir, "console.log") }

// Boot powers the guest on, and returns when containerd has started in it.
func (g *Guest) Boot() error {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("make the shell's channel: %w", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "shell"), os.NewFile(uintptr(fds[1]), "shell")

	cmd := exec.Command("qemu-system-x86_64", g.arguments()...)
	cmd.ExtraFiles = []*os.File{theirs}
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	err = cmd.Start()
	_ = theirs.Close()
	if err != nil {
		_ = ours.Close()
		return fmt.Errorf("start QEMU (make vm-packages installs it): %w", err)
	}
	g.qemu, g.shell, g.replies = cmd, ours, bufio.NewReader(ours)

	if err := g.shell.SetDeadline(time.Now().Add(bootTimeout)); err != nil {
		return err
	}
	if line, err := g.replies.ReadString('\n'); err != nil {
		return fmt.Errorf("wait for the guest to boot: %w", err)
	} else if line != "ready\n" {
		return fmt.Errorf("the guest's shell greeted with %q", line)
	}
	return nil
}

func (g *Guest) arguments() []string {
	commandLine := []string{
		"root=/dev/nvme0n1", "rootwait", "rw", "console=ttyS0", "panic=-1",
		"loglevel=4", "systemd.show_status=1", "systemd.log_color=0",
		// These only cost time under emulation, or misjudge its timers.
		"mitigations=off", "cryptomgr.notests", "no_timer_check", "tsc=reliable",
		"init_on_alloc=0", "transparent_hugepage=never",
		// With fine timers, the Go runtime's 20 µs sleeps would take most of the guest's time.
		"highres=off",
		// Code at fixed addresses is translated once, not once for each process.
		"norandmaps",
	}
	return []string{
		"-accel", "tcg", "-cpu", "qemu64,+rdrand", "-smp", "1", "-m", "3G",
		"-nodefaults", "-nic", "none", "-display", "none", "-no-reboot",
		"-kernel", g.kernel, "-append", strings.Join(commandLine, " "),
		// What the guest has sent to its disk survives in the host's page
		// cache when QEMU is killed, so the host need not flush.
		"-drive", "if=none,id=disk,format=raw,cache=unsafe,file=" + escape(g.disk()),
		"-device", "nvme,drive=disk,serial=root",
		"-chardev", "file,id=console,path=" + escape(g.console()), "-serial", "chardev:console",
		"-chardev", "socket,id=shell,fd=3",
		"-device", "virtio-serial-pci", "-device", "virtserialport,chardev=shell,nr=1",
	}
}

// escape makes a path safe inside one of QEMU's comma-separated options.
func escape(path string) string { return strings.ReplaceAll(path, ",", ",,") }

// On reports whether the guest has power.
func (g *Guest) On() bool { return g.qemu != nil }

// CutPower kills QEMU: whatever the guest had not sent to its disk is lost.
// It returns what the guest had printed and nobody had read yet.
func (g *Guest) CutPower() string {
	if !g.On() {
		return ""
	}
	_ = g.qemu.Process.Kill()
	_ = g.qemu.Wait() // Reports the kill.
	_ = g.shell.SetDeadline(time.Time{})
	var unread strings.Builder
	_, _ = g.replies.WriteTo(&unread) // Ends in a reset if QEMU left input unread.
	_ = g.shell.Close()
	g.qemu = nil
	return unread.String()
}

// AwaitPowerOff waits for a shutdown or reboot that is under way to end. The
// guest stays off after either.
func (g *Guest) AwaitPowerOff(timeout time.Duration) error {
	process := g.qemu.Process
	plug := time.AfterFunc(timeout, func() { _ = process.Kill() })
	err := g.qemu.Wait()
	g.qemu = nil
	if !plug.Stop() {
		err = fmt.Errorf("the guest was still up after %v", timeout)
	}
	return errors.Join(err, g.shell.Close())
}

// Console returns what the latest boot printed on the serial console.
func (g *Guest) Console() string {
	log, err := os.ReadFile(g.console())
	if err != nil {
		return err.Error()
	}
	return string(log)
}
