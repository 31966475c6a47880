package harness

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// Image is the test image. Its entry point is /workload and its command is
// "pause", so it also serves as CRI's sandbox image.
const Image = "localhost/workload:latest"

// ImportImage builds the test image and unpacks it in a namespace.
func (n *Node) ImportImage(ctx context.Context, namespace string) error {
	ctx = namespaces.WithNamespace(ctx, namespace)
	archive, err := ImageArchive()
	if err != nil {
		return err
	}
	images, err := n.Client.Import(ctx, bytes.NewReader(archive))
	if err != nil {
		return fmt.Errorf("import the test image: %w", err)
	}
	if err := containerd.NewImage(n.Client, images[0]).Unpack(ctx, ""); err != nil {
		return fmt.Errorf("unpack the test image (overlayfs must work in %s: load the module, or set TMPDIR to another file system): %w", os.TempDir(), err)
	}
	return nil
}

// ImageArchive returns the test image in the format of "docker save".
func ImageArchive() ([]byte, error) {
	workload, err := os.ReadFile(Workload())
	if err != nil {
		return nil, err
	}
	layer, err := tarball(
		file{"workload", workload},
		file{"etc/passwd", []byte("root:x:0:0::/:/workload\n")},
		file{"etc/group", []byte("root:x:0:\n")},
	)
	if err != nil {
		return nil, err
	}
	config, err := json.Marshal(ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   ocispec.ImageConfig{Entrypoint: []string{"/workload"}, Cmd: []string{"pause"}},
		RootFS:   ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(layer)}},
	})
	if err != nil {
		return nil, err
	}
	manifest := fmt.Appendf(nil, `[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, Image)
	return tarball(file{"manifest.json", manifest}, file{"config.json", config}, file{"layer.tar", layer})
}

type file struct {
	name    string
	content []byte
}

func tarball(files ...file) ([]byte, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, f := range files {
		headerErr := w.WriteHeader(&tar.Header{Name: f.name, Mode: 0o755, Size: int64(len(f.content))})
		if _, err := w.Write(f.content); headerErr != nil || err != nil {
			return nil, errors.Join(headerErr, err)
		}
	}
	err := w.Close()
	return archive.Bytes(), err
}

// A Container describes a container of the test image.
type Container struct {
	ID string
	// Steps are the workload's arguments, separated by spaces: "await go exit 42".
	Steps string
	// Runtime is the runtime's name. The default is the function Runtime's.
	Runtime        string
	RuntimeOptions any
	// Pod makes the containers that share it share a shim.
	Pod    string
	Labels map[string]string
	Spec   []oci.SpecOpts
}

// NewContainer creates a container, without a task, in the namespace of ctx or the default one.
func (n *Node) NewContainer(ctx context.Context, c Container) (containerd.Container, error) {
	ctx = n.Context(ctx)
	image, err := n.Client.GetImage(ctx, Image)
	if err != nil {
		return nil, err
	}
	// oci.WithImageConfig would mount the snapshot on the host.
	spec := []oci.SpecOpts{
		oci.WithProcessArgs(ProcessSpec(c.Steps).Args...),
		oci.WithMounts([]specs.Mount{{Type: "bind", Source: n.SharedDir(), Destination: "/shared", Options: []string{"bind", "rw"}}}),
	}
	if c.Pod != "" {
		spec = append(spec, oci.WithAnnotations(map[string]string{"io.containerd.runc.v2.group": c.Pod}))
	}
	return n.Client.NewContainer(ctx, c.ID,
		containerd.WithImage(image),
		containerd.WithNewSnapshot(c.ID, image),
		containerd.WithRuntime(cmp.Or(c.Runtime, Runtime()), c.RuntimeOptions),
		containerd.WithAdditionalContainerLabels(c.Labels),
		containerd.WithNewSpec(append(spec, c.Spec...)...),
	)
}

// ProcessSpec describes an exec of the workload with those steps.
func ProcessSpec(steps string) *specs.Process {
	return &specs.Process{Args: append([]string{"/workload"}, strings.Fields(steps)...), Cwd: "/"}
}

// Trigger ends the workload step "await NAME", now or whenever it is reached.
func (n *Node) Trigger(name string) error {
	return os.WriteFile(filepath.Join(n.SharedDir(), name), nil, 0o666)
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
