package shimtest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/testnode"
)

// Image is the test image. Its one program, /workload, takes [Container.Steps] as its arguments.
// The image's command is "pause", so it also serves as CRI's sandbox image.
const Image = "localhost/workload:latest"

// ImportImage builds [Image] and unpacks it in a namespace.
func (n *Node) ImportImage(ctx context.Context, namespace string) error {
	ctx = namespaces.WithNamespace(ctx, namespace)
	archive, err := testnode.ImageArchive(Image, n.helper("workload"))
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

// A Container describes a container of [Image].
type Container struct {
	ID string
	// Steps is what the container does, in order and separated by spaces, as in "await go exit 42".
	// It exits with 0 after the last step, and with 99 at one that it does not know.
	//
	//	await NAME        block until Node.Trigger(NAME)
	//	echo WORD         write a line to stdout
	//	warn WORD         write a line to stderr
	//	sleep DURATION    sleep, as in "sleep 2s"
	//	alloc MIB         take that much memory and keep it
	//	trap SIGNAL CODE  from now on exit with CODE on that signal, as in "trap TERM 7"
	//	pause             block for ever
	//	exit CODE         exit
	Steps string
	// Runtime is the runtime's name. The default is this shim's, and "io.containerd.runc.v2" is the stock shim's.
	Runtime string
	// RuntimeOptions go to containerd.WithRuntime.
	RuntimeOptions any
	// Pod makes the containers that share it share a shim.
	Pod    string
	Labels map[string]string
	// Spec is applied to the OCI spec last.
	Spec []oci.SpecOpts
}

// NewContainer creates a container, without a task, in the namespace of ctx or the default one.
func (n *Node) NewContainer(ctx context.Context, c Container) (containerd.Container, error) {
	ctx = testnode.WithDefaultNamespace(ctx, n.Namespace)
	image, err := n.Client.GetImage(ctx, Image)
	if err != nil {
		return nil, err
	}
	// oci.WithImageConfig would mount the snapshot on the host.
	spec := []oci.SpecOpts{
		oci.WithProcessArgs(testnode.WorkloadArgs(c.Steps)...),
		oci.WithMounts([]specs.Mount{{Type: "bind", Source: n.files.SharedDir(), Destination: "/shared", Options: []string{"bind", "rw"}}}),
	}
	if c.Pod != "" {
		spec = append(spec, oci.WithAnnotations(map[string]string{"io.containerd.runc.v2.group": c.Pod}))
	}
	return n.Client.NewContainer(ctx, c.ID,
		containerd.WithImage(image),
		containerd.WithNewSnapshot(c.ID, image),
		containerd.WithRuntime(cmp.Or(c.Runtime, version.RuntimeName), c.RuntimeOptions),
		containerd.WithAdditionalContainerLabels(c.Labels),
		containerd.WithNewSpec(append(spec, c.Spec...)...),
	)
}

// Run creates a container and starts its task, with no input or output.
// For those, give the task of [Node.NewContainer] streams in [Node.FIFODir].
func (n *Node) Run(ctx context.Context, c Container) (containerd.Task, error) {
	container, err := n.NewContainer(ctx, c)
	if err != nil {
		return nil, err
	}
	task, err := container.NewTask(ctx, cio.NullIO)
	if err != nil {
		return nil, err
	}
	if err := task.Start(ctx); err != nil {
		return nil, err
	}
	return task, nil
}

// Trigger ends the step "await NAME" in every container, now or whenever it is reached. It needs no containerd.
func (n *Node) Trigger(name string) error {
	return os.WriteFile(filepath.Join(n.files.SharedDir(), name), nil, 0o666)
}

// AwaitExit waits until a process in the node has exited and its shim has reaped it. It needs no containerd.
func (n *Node) AwaitExit(ctx context.Context, pid uint32) error {
	if err := poll(ctx, func() bool {
		_, err := os.Stat(n.HostPath(fmt.Sprint("/proc/", pid)))
		return errors.Is(err, fs.ErrNotExist)
	}); err != nil {
		return fmt.Errorf("process %d has not exited: %w", pid, err)
	}
	return nil
}
