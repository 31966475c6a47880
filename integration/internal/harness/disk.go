package harness

import (
	"bytes"
	"compress/bzip2"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// emptyExt4 is an empty file system, so that the tests need no mkfs. It was made with:
//
//	mkfs.ext4 -b 4096 -N 1024 -m 0 -O ^has_journal,^resize_inode ext4.img 16M && bzip2 -9 ext4.img
//
//go:embed testdata/ext4.img.bz2
var emptyExt4 []byte

// emptyOldExt4 was made in the same way, with -I 128. Its inodes have no room for a birth time.
//
//go:embed testdata/ext4-small-inodes.img.bz2
var emptyOldExt4 []byte

// A Disk is a small ext4 file system on a loop device, mounted in a node. It goes away with the node.
type Disk struct {
	// Dir is the mount point, in the node.
	Dir string

	f      *Fixture
	loop   string
	device uint64
}

// NewDisk mounts an empty Disk on a directory, which it creates if needed.
func (f *Fixture) NewDisk(dir string) *Disk {
	f.T.Helper()
	return f.newDisk(dir, emptyExt4)
}

// NewDiskWithoutBirthTimes is NewDisk with a file system that keeps none.
func (f *Fixture) NewDiskWithoutBirthTimes(dir string) *Disk {
	f.T.Helper()
	return f.newDisk(dir, emptyOldExt4)
}

func (f *Fixture) newDisk(dir string, compressed []byte) *Disk {
	f.T.Helper()
	image, err := os.CreateTemp(f.Dir, "disk")
	f.Must(err)
	_, err = io.Copy(image, bzip2.NewReader(bytes.NewReader(compressed)))
	f.Must(errors.Join(err, image.Close()))

	loop, err := mount.SetupLoop(image.Name(), mount.LoopParams{Autoclear: true})
	require.NoError(f.T, err, "this test needs loop devices: modprobe loop")
	f.T.Cleanup(func() { _ = loop.Close() }) // Until then the device outlasts a reboot.
	var stat unix.Stat_t
	f.Must(unix.Fstat(int(loop.Fd()), &stat))
	f.Must(f.Mount(loop.Name(), dir, "ext4", 0, ""))
	return &Disk{Dir: dir, f: f, loop: loop.Name(), device: stat.Rdev}
}

// Remount mounts the disk again after a reboot.
func (d *Disk) Remount() {
	d.f.T.Helper()
	d.f.Must(d.f.Mount(d.loop, d.Dir, "ext4", 0, ""))
}

// Freeze makes every change to the disk sleep in the kernel, where not even SIGKILL
// ends it, until thaw is called or the test ends. A process outside the node holds
// the freeze, and thaws the disk even if the test binary is killed.
func (d *Disk) Freeze() (thaw func()) {
	f := d.f
	f.T.Helper()
	root, err := os.Open(f.HostPath(d.Dir))
	f.Must(err)
	defer root.Close()
	var stat unix.Stat_t
	f.Must(unix.Fstat(int(root.Fd()), &stat))
	require.Equal(f.T, d.device, stat.Dev, "refusing to freeze %s, which is no longer the test's disk", d.Dir)

	var stderr bytes.Buffer
	guard := exec.Command(helper("nodeinit"), "freeze")
	guard.ExtraFiles, guard.Stderr = []*os.File{root}, &stderr
	guard.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	life, err := guard.StdinPipe()
	f.Must(err)
	frozen, err := guard.StdoutPipe()
	f.Must(err)
	f.Must(guard.Start())
	thaw = sync.OnceFunc(func() {
		_ = life.Close()
		err := guard.Wait()
		assert.NoError(f.T, err, stderr.String())
	})
	f.T.Cleanup(thaw)
	_, err = frozen.Read(make([]byte, 1))
	require.NoError(f.T, err, "the disk was not frozen")
	return thaw
}

// AwaitStuckThread waits until a thread in the node stays in uninterruptible sleep, as one does that writes to a frozen Disk.
func (f *Fixture) AwaitStuckThread() {
	f.T.Helper()
	// Any thread may sleep so for a moment. One that is stuck has not run between two looks.
	const interval = 250 * time.Millisecond
	var earlier map[string]bool
	f.Eventually("a thread is stuck in the kernel", func() bool {
		now := f.uninterruptibleThreads()
		for thread := range now {
			if earlier[thread] {
				return true
			}
		}
		earlier = now
		time.Sleep(interval)
		return false
	})
}

// uninterruptibleThreads names each thread in state D, together with its counts of context switches.
func (n *Node) uninterruptibleThreads() map[string]bool {
	threads := map[string]bool{}
	paths, _ := filepath.Glob(n.HostPath("/proc/[0-9]*/task/*/status"))
	for _, path := range paths {
		status, _ := os.ReadFile(path)
		if before, switches, _ := strings.Cut(string(status), "voluntary_ctxt_switches:"); strings.Contains(before, "State:\tD") {
			threads[fmt.Sprint(path, switches)] = true
		}
	}
	return threads
}
