package integration

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/ledger"
)

var missingExecutable = []oci.SpecOpts{oci.WithProcessArgs("/no-such-program")}

// No event, exit, process, mount or cgroup remains. The ledger notes the error, if the shim got far enough to find it.
func TestFailedCreateNamesTheCauseAndLeavesNothing(t *testing.T) {
	t.Parallel()
	remove := func(name string) func(*harness.Fixture, containerd.Container) {
		return func(f *harness.Fixture, _ containerd.Container) { f.Must(os.Remove(filepath.Join(f.BinDir(), name))) }
	}
	for name, c := range map[string]struct {
		options    harness.Options
		spec       []oci.SpecOpts
		stdio      cio.Creator
		sabotage   func(*harness.Fixture, containerd.Container)
		causes     []string
		unrecorded bool
	}{
		"missing executable": {spec: missingExecutable, causes: []string{"OCI runtime create failed: ", "/no-such-program"}},
		"config.json is not JSON": {
			sabotage: func(f *harness.Fixture, c containerd.Container) {
				replaceSpec(f, c, `{"ociVersion": "1.0.2", "linux": 7`)
			},
			causes:     []string{"unexpected end of JSON input"},
			unrecorded: true,
		},
		"config.json makes no sense": {
			spec: []oci.SpecOpts{func(_ context.Context, _ oci.Client, _ *containers.Container, s *oci.Spec) error {
				s.Linux.Namespaces[1].Type = "no-such-namespace"
				return nil
			}},
			causes: []string{"OCI runtime create failed: ", "no-such-namespace"},
		},
		"no runc": {
			options:    harness.Options{Path: []string{}},
			sabotage:   remove("runc"),
			causes:     []string{"runc", "not found"},
			unrecorded: true,
		},
		"no keeper": {
			options:    harness.Options{PrivateShim: true, Path: []string{}},
			sabotage:   remove(version.KeeperBinary),
			causes:     []string{version.KeeperBinary},
			unrecorded: true,
		},
		"bad settings":         {options: harness.Options{Settings: "spool_limt = 1"}, causes: []string{"settings.toml", "spool_limt"}, unrecorded: true},
		"unknown stdio scheme": {stdio: unattended(cio.Config{Stdout: "smoke://signals", Stderr: "smoke://signals"}), causes: []string{"smoke"}, unrecorded: true},
		"missing FIFO":         {stdio: unattended(cio.Config{Stdout: "/run/no-such-fifo"}), causes: []string{"/run/no-such-fifo"}},
		"missing logger":       {stdio: cio.BinaryIO("/run/no-such-logger", nil), causes: []string{"/run/no-such-logger"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, c.options)
			container, err := f.NewContainer(f.Ctx, harness.Container{ID: "doomed", Steps: "mark ran", Spec: c.spec})
			f.Must(err)
			if c.sabotage != nil {
				c.sabotage(f, container)
			}
			if c.stdio == nil {
				c.stdio = f.Streams(nil, &harness.Buffer{}, &harness.Buffer{})
			}

			_, err = container.NewTask(f.Ctx, c.stdio)
			for _, cause := range c.causes {
				require.ErrorContains(t, err, cause)
			}
			// With the server gone, no event can still be on its way.
			f.Must(f.AwaitNoLeaks(f.Ctx))
			requireNeverCreated(f, "doomed")
			assert.Zero(t, f.Marks("ran"))
			// The ledger has the cause, unless the task was refused before its ledger was known.
			if !c.unrecorded {
				failures, err := f.Ledger(ledger.Query{ID: "doomed", StartFailures: true})
				f.Must(err)
				require.Len(t, failures.Records, 1)
				assert.Contains(t, failures.Records[0].StartError, c.causes[0])
			}
		})
	}
}

func replaceSpec(f *harness.Fixture, c containerd.Container, content string) {
	f.T.Helper()
	url, err := typeurl.TypeURL(&oci.Spec{})
	f.Must(err)
	f.Must(c.Update(f.Ctx, func(_ context.Context, _ *containerd.Client, c *containers.Container) error {
		c.Spec = &anypb.Any{TypeUrl: url, Value: []byte(content)}
		return nil
	}))
}

func requireNeverCreated(f *harness.Fixture, id string) {
	f.T.Helper()
	require.Empty(f.T, story(eventsOf(f, id)))
	records, err := f.Records(id)
	f.Must(err)
	require.Empty(f.T, records)
}

func TestFailedCreateSparesItsPod(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	pod := f.Run(harness.Container{ID: "pod", Pod: "pod", Steps: "pause"}, nil)
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "doomed", Pod: "pod", Spec: missingExecutable})
	f.Must(err)
	_, err = container.NewTask(f.Ctx, cio.NullIO)
	require.ErrorContains(t, err, "/no-such-program")

	requireNoTrace(f, "doomed")
	requireNeverCreated(f, "doomed")
	requireRunning(f, pod)
	f.Must(container.Delete(f.Ctx, containerd.WithSnapshotCleanup))
	requireExit(f, f.Run(harness.Container{ID: "doomed", Pod: "pod", Steps: "exit 5"}, nil), 5)
}
