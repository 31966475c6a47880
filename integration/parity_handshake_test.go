package integration

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	taskv2 "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// handMadeBundle lays out a bundle as containerd does, for a workload that exits 42.
func handMadeBundle(f *harness.Fixture, id string) string {
	f.T.Helper()
	bundle := filepath.Join(f.Dir, "bundles", f.Namespace, id)
	work := filepath.Join(f.Root(), "io.containerd.runtime.v2.task", f.Namespace, id)
	f.Must(os.MkdirAll(filepath.Join(bundle, "rootfs"), 0o755))
	f.Must(os.MkdirAll(work, 0o755))
	f.T.Cleanup(func() { f.Must(os.RemoveAll(work)) })
	f.Must(os.Symlink(work, filepath.Join(bundle, "work")))
	f.Must(unix.Mkfifo(filepath.Join(bundle, "log"), 0o600))
	f.Must(harness.Install(harness.Workload(), filepath.Join(bundle, "rootfs", "workload")))
	spec, err := oci.GenerateSpec(f.Ctx, nil, &containers.Container{ID: id}, oci.WithProcessArgs("/workload", "exit", "42"))
	f.Must(err)
	config, err := json.Marshal(spec)
	f.Must(err)
	f.Must(os.WriteFile(filepath.Join(bundle, "config.json"), config, 0o644))
	return bundle
}

// The test plays a daemon before 2.3. "make test-compat" runs real ones.
func TestParityOldHandshakeAndTaskAPIv2(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})
	for id, daemon := range map[string]struct {
		env       []string
		options   any
		readsJSON bool
	}{
		"1.6":         {},
		"1.7":         {env: []string{"MAX_SHIM_VERSION=2"}, readsJSON: true},
		"1.7-options": {env: []string{"MAX_SHIM_VERSION=2"}, readsJSON: true, options: &runcoptions.Options{NoNewKeyring: true}},
	} {
		run(id, func(t *testing.T, f *harness.Fixture) {
			bundle := handMadeBundle(f, id)
			shim := func(stdin []byte, args ...string) *harness.Cmd {
				cmd := f.Command(f.Ctx, shimBinaryName(), append([]string{"-namespace", f.Namespace, "-address", f.Address(), "-publish-binary", "/usr/bin/containerd", "-id", id}, args...)...)
				cmd.Env = append(append(cmd.Env, "TTRPC_ADDRESS="+f.Address()+".ttrpc"), daemon.env...)
				cmd.Dir, cmd.Stdin = bundle, bytes.NewReader(stdin)
				return cmd
			}

			// containerd reads stdout and stderr as one.
			out, err := shim(encodeOptions(f, daemon.options), "-debug", "start").CombinedOutput()
			require.NoError(t, err, "%s", out)
			reply := struct {
				Version           int
				Address, Protocol string
			}{2, strings.TrimSpace(string(out)), "ttrpc"}
			if daemon.readsJSON && json.Valid(out) {
				f.Must(json.Unmarshal(out, &reply))
			}
			require.Equal(t, 2, reply.Version)
			require.Equal(t, "ttrpc", reply.Protocol)
			conn, err := f.DialUnix(strings.TrimPrefix(reply.Address, "unix://"))
			f.Must(err)
			client := ttrpc.NewClient(conn)
			defer client.Close()
			service := taskv2.NewTTRPCTaskClient(client)

			created, err := service.Create(f.Ctx, &taskv2.CreateTaskRequest{ID: id, Bundle: bundle})
			f.Must(err)
			connected, err := service.Connect(f.Ctx, &taskv2.ConnectRequest{ID: id})
			f.Must(err)
			assert.Equal(t, created.Pid, connected.TaskPid)
			_, err = service.Start(f.Ctx, &taskv2.StartRequest{ID: id})
			f.Must(err)
			exit, err := service.Wait(f.Ctx, &taskv2.WaitRequest{ID: id})
			f.Must(err)
			assert.EqualValues(t, 42, exit.ExitStatus)
			state, err := service.State(f.Ctx, &taskv2.StateRequest{ID: id})
			f.Must(err)
			assert.Equal(t, task.Status_STOPPED, state.Status)
			deleted, err := service.Delete(f.Ctx, &taskv2.DeleteRequest{ID: id})
			f.Must(err)
			assert.Equal(t, exit.ExitedAt.AsTime(), deleted.ExitedAt.AsTime())
			f.AwaitEvent("/tasks/exit", id, "")
			// The shim may be gone before it has replied.
			_, _ = service.Shutdown(f.Ctx, &taskv2.ShutdownRequest{ID: id})
			f.Must(client.Close())

			out, err = shim(nil, "-bundle", bundle, "delete").Output()
			f.Must(err)
			f.Must(proto.Unmarshal(out, &taskv2.DeleteResponse{}))
			f.Must(f.AwaitEnd(f.Ctx, int(connected.ShimPid)))
		})
	}
}
