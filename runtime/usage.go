package runtime

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what a cgroup has counted. A figure that it does not have is zero.
type Usage struct {
	OOMKills   uint64
	CPUTime    time.Duration
	PeakMemory uint64
	// Gone says that the cgroup was removed before its OOM kills were read.
	Gone bool
}

const oomKillsPrefix = "oom_kill "

// The order of UsageFiles. A keeper returns its samples in the order that an
// earlier server gave, so append only.
const (
	oomFile = iota
	cpuFile
	peakFile
)

// UsageFiles names the files that Usage reads. The keeper samples them as a
// process exits, because systemd removes an empty cgroup at once.
func (c Cgroup) UsageFiles() []string {
	file := func(controller, name string) string {
		if dir := c.dir(controller); dir != "" {
			return filepath.Join(dir, name)
		}
		return ""
	}
	if c.Unified != "" {
		return []string{oomFile: file("", "memory.events"), cpuFile: file("", "cpu.stat"), peakFile: file("", "memory.peak")}
	}
	return []string{
		oomFile:  file("memory", "memory.oom_control"),
		cpuFile:  file("cpuacct", "cpuacct.usage"),
		peakFile: file("memory", "memory.max_usage_in_bytes"),
	}
}

// Usage parses samples of UsageFiles, and reads the files that have none.
func (c Cgroup) Usage(samples []string) Usage {
	contents := make([]string, peakFile+1)
	copy(contents, samples)
	for i, path := range c.UsageFiles() {
		if contents[i] == "" {
			content, _ := os.ReadFile(path)
			contents[i] = string(content)
		}
	}
	usage := Usage{OOMKills: figure(contents[oomFile], oomKillsPrefix), PeakMemory: figure(contents[peakFile], "")}
	usage.Gone = contents[oomFile] == ""
	if c.Unified != "" {
		usage.CPUTime = time.Duration(figure(contents[cpuFile], "usage_usec ")) * time.Microsecond
	} else {
		usage.CPUTime = time.Duration(figure(contents[cpuFile], ""))
	}
	return usage
}

// OOMKills reads that one figure of Usage, and reports whether it could.
func (c Cgroup) OOMKills() (kills uint64, ok bool) {
	content, err := os.ReadFile(c.UsageFiles()[oomFile])
	return figure(string(content), oomKillsPrefix), err == nil
}

// ChildOOMKills counts what cgroup v1 leaves out of OOMKills. It counts a kill only in
// the victim's own cgroup, whichever limit was reached, and forgets it with that cgroup.
func (c Cgroup) ChildOOMKills() (kills uint64) {
	root := c.dir("memory")
	// A directory has two links and one for each subdirectory. Most containers have none.
	if st := new(unix.Stat_t); c.Unified != "" || unix.Stat(root, st) != nil || st.Nlink == 2 {
		return 0
	}
	_ = eachCgroup(root, func(dir string) error {
		if dir != root {
			content, _ := os.ReadFile(filepath.Join(dir, "memory.oom_control"))
			kills += figure(string(content), oomKillsPrefix)
		}
		return nil
	})
	return kills
}

// figure returns the number on the first line that starts with prefix.
func figure(content, prefix string) uint64 {
	for line := range strings.Lines(content) {
		if value, ok := strings.CutPrefix(line, prefix); ok {
			n, _ := strconv.ParseUint(strings.TrimSpace(value), 10, 64)
			return n
		}
	}
	return 0
}
