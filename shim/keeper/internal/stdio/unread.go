package stdio

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
)

// SaveUnread says that the process has exited, and that its output is to outlast the keeper. From now on,
// a stream without a reader has all that is unread in one plain file. Call it once. It never blocks.
func (s *Set) SaveUnread() { close(s.exited) }

// saveUnread brings the file up to date.
func (o *fifoOutput) saveUnread() {
	if !closed(o.exited) || closed(o.released) {
		return
	}
	spooled := o.spool.size.Load()
	size := int64(unread(o.fifo)+o.relay.size+unread(o.source.file)) + spooled
	if size == o.saved {
		return
	}
	o.removeSaved()
	if o.saved = size; size == 0 || !o.canGetReader() {
		return
	}
	var err error
	if size == spooled && o.spool.head == 0 && o.sourceEnded {
		err = os.Link(o.spool.file.Name(), o.savePath)
	} else {
		err = o.copyUnread(size)
	}
	if err != nil {
		stderr.Printf("the unread output for %s would not outlast a reboot: %v", o.fifo.Name(), err)
		return
	}
	go flushFiles(o.savePath, o.spool.dir)
}

// removeSaved is not called while a reader is at work. So a power cut at that time repeats lines, and loses none.
func (o *fifoOutput) removeSaved() {
	if o.saved > 0 {
		_ = os.Remove(o.savePath)
	}
}

// copyUnread writes the file from each place that holds output, oldest first, and leaves them as they are.
func (o *fifoOutput) copyUnread(size int64) error {
	if free, err := o.spool.quota.free(o.spool.dir); err != nil || free < size {
		return errors.Join(errQuota, err)
	}
	fifo, err := reopen(o.fifo, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return err
	}
	defer unix.Close(fifo)
	file, err := os.OpenFile(o.savePath, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = errors.Join(copyPipe(file, fifo), o.spool.copyTo(file), o.relay.copyTo(file), copyPipe(file, descriptor(o.source.file)), file.Close())
	if err != nil {
		_ = os.Remove(o.savePath)
	}
	return err
}

func (s *spool) copyTo(w io.Writer) error {
	if s.empty() {
		return nil
	}
	size := s.size.Load()
	beforeWrap := min(size, s.limit-s.head)
	_, err := io.Copy(w, io.MultiReader(io.NewSectionReader(s.file, s.head, beforeWrap), io.NewSectionReader(s.file, 0, size-beforeWrap)))
	return err
}

func (r *relay) copyTo(w io.Writer) (err error) {
	if r.copied != nil {
		_, err = w.Write(r.copied[:r.size])
	} else if r.size > 0 {
		err = copyPipe(w, r.ends[0])
	}
	return err
}

// copyPipe writes what a pipe holds, without taking it out.
func copyPipe(w io.Writer, pipe int) error {
	duplicate, input, err := os.Pipe()
	if err != nil {
		return err
	}
	defer duplicate.Close()
	capacity, _ := unix.FcntlInt(uintptr(pipe), unix.F_GETPIPE_SZ, 0)
	if _, err = unix.FcntlInt(uintptr(descriptor(input)), unix.F_SETPIPE_SZ, capacity); err == nil {
		_, err = unix.Tee(pipe, descriptor(input), capacity, unix.SPLICE_F_NONBLOCK)
	}
	if _ = input.Close(); err != nil && !errors.Is(err, unix.EAGAIN) {
		return err
	}
	_, err = io.Copy(w, duplicate)
	return err
}

// flushFiles ignores failures, which would matter only in a power cut.
func flushFiles(paths ...string) {
	for _, path := range paths {
		if f, err := os.Open(path); err == nil {
			_ = errors.Join(f.Sync(), f.Close())
		}
	}
}
