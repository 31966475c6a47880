package ledgerfile

import (
	"errors"
	"io/fs"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Read returns a run's record. Its error is an *fs.PathError.
func (d Dir) Read(k Key) (f File, err error) {
	path := d.Record(k)
	readUntilWhole(func() bool {
		f, err = ReadPath(k, path)
		return !f.Torn && !errors.Is(err, ErrDamaged)
	})
	return f, err
}

// readUntilWhole repeats a read a few times. Readers take no lock, so that none can hold up an
// exit. They may then meet a write halfway, and so look again before they believe in damage.
func readUntilWhole(read func() (whole bool)) {
	for pause := 50 * time.Microsecond; !read() && pause <= 5*time.Millisecond; pause *= 10 {
		time.Sleep(pause)
	}
}

// Complete adds to a record what its file cannot say: that a reboot ended the run, or why it did not start.
func (d Dir) Complete(r Record, boot Boot) Record {
	if r = boot.Settle(r); r.Source == SourceWait && r.StartedAt.IsZero() {
		if failure, err := d.StartFailures().Read(KeyOf(r)); err == nil {
			r.StartError = failure.StartError
		}
	}
	return r
}

// A buffer has room to tell that a file is too long for a record.
type buffer [maxFileSize + 1]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// ReadPath reads the record of k at path, once. Its error is an *fs.PathError.
func ReadPath(k Key, path string) (File, error) {
	buffer := buffers.Get().(*buffer)
	defer buffers.Put(buffer)
	n, err := readInto(buffer[:], path)
	var f File
	if err == nil {
		f, err = Decode(k, buffer[:n])
	}
	if err != nil {
		return File{}, &fs.PathError{Op: "read", Path: path, Err: err}
	}
	return f, nil
}

// readInto does without package os, whose extra system calls show in a long listing.
func readInto(buffer []byte, path string) (int, error) {
	fd, err := uninterrupted(func() (int, error) {
		return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	})
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	size := 0
	for size < len(buffer) {
		n, err := uninterrupted(func() (int, error) { return unix.Read(fd, buffer[size:]) })
		if n <= 0 {
			return size, err
		}
		size += n
	}
	return size, nil
}

func uninterrupted(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

// InParallel calls do for each number below n, from a few goroutines.
func InParallel(n int, do func(i int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(n, runtime.GOMAXPROCS(0), 8) {
		workers.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				do(i)
			}
		})
	}
	workers.Wait()
}

// DiskSpace returns the bytes allocated to those of the records that still exist.
func (d Dir) DiskSpace(keys []Key) int64 {
	var blocks atomic.Int64
	InParallel(len(keys), func(i int) {
		var stat unix.Stat_t
		if unix.Lstat(d.Record(keys[i]), &stat) == nil {
			blocks.Add(stat.Blocks)
		}
	})
	return blocks.Load() * 512
}
