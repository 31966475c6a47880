package harness

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandboxshim/sandboxshim/internal/testnode"
	"github.com/sandboxshim/sandboxshim/shimtest"
)

// Image is the test image. Its entry point is /workload and its command is
// "pause", so it also serves as CRI's sandbox image.
const Image = shimtest.Image

// ImageArchive returns the test image in the format of "docker save".
func ImageArchive() ([]byte, error) { return testnode.ImageArchive(Image, Workload()) }

// A Container describes a container of the test image.
type Container = shimtest.Container

// NewContainer is shimtest's, with the runtime under test as the default.
func (n *Node) NewContainer(ctx context.Context, c Container) (containerd.Container, error) {
	c.Runtime = cmp.Or(c.Runtime, Runtime())
	return n.Node.NewContainer(ctx, c)
}

// ProcessSpec describes an exec of the workload with those steps.
func ProcessSpec(steps string) *specs.Process {
	return &specs.Process{Args: testnode.WorkloadArgs(steps), Cwd: "/"}
}

// Marks counts how often the workload step "mark NAME" has run.
func (n *Node) Marks(name string) int {
	content, _ := os.ReadFile(filepath.Join(n.SharedDir(), name))
	return bytes.Count(content, []byte("\n"))
}

// Stream returns the workload's step that writes steadily until Trigger, at a pace that the machine can keep.
func Stream(until string) string {
	return fmt.Sprintf("stream %v %s", Scaled(2*time.Millisecond), until)
}

// Numbered returns what the workload step "count FROM LINES" writes.
func Numbered(from, lines int) []byte {
	// Formatting millions of lines takes long under the race detector, so count in place.
	out, line := make([]byte, 0, lines*LineSize), fmt.Appendf(nil, "%015d\n", from)
	for range lines {
		out = append(out, line...)
		digit := LineSize - 2
		for ; line[digit] == '9'; digit-- {
			line[digit] = '0'
		}
		line[digit]++
	}
	return out
}

// LineSize is the length of a numbered line.
const LineSize = 16
