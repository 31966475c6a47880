package storm

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// stamps returns the times that a container wrote down: as its first step, and before its last.
// The file alone shows that the container has run.
func stamps(shared, name string) (times []time.Time, ran bool) {
	content, err := os.ReadFile(filepath.Join(shared, name))
	for field := range strings.FieldsSeq(string(content)) {
		nanoseconds, _ := strconv.ParseInt(field, 10, 64)
		times = append(times, time.Unix(0, nanoseconds))
	}
	return times, err == nil
}

// A container writes one line to each of these, in this order.
var streams = []string{"stderr", "stdout"}

// fifos tell whether containerd has taken a container's lines. The kernel sets a FIFO's access time when
// a read returns bytes. They are held with O_PATH, which makes the storm neither a reader nor a writer.
type fifos struct{ files []*os.File }

// watch takes the FIFOs in CRI's directory for a container.
func (f *fifos) watch(dir string) error {
	for _, stream := range streams {
		paths, _ := filepath.Glob(filepath.Join(dir, "io", "*", "*-"+stream))
		for _, path := range paths {
			if err := os.Chtimes(path, time.Unix(0, 0), time.Time{}); err != nil {
				return err
			}
			file, err := os.OpenFile(path, unix.O_PATH, 0)
			if err != nil {
				return err
			}
			f.files = append(f.files, file)
		}
	}
	return nil
}

// close returns when each stream was read, for those that were. The times can be a clock tick early.
func (f *fifos) close() map[string]time.Time {
	read := map[string]time.Time{}
	for _, file := range f.files {
		var stat unix.Stat_t
		if unix.Fstat(int(file.Fd()), &stat) == nil && stat.Atim.Sec != 0 {
			read[file.Name()[strings.LastIndexByte(file.Name(), '-')+1:]] = time.Unix(stat.Atim.Unix())
		}
		_ = file.Close()
	}
	return read
}
