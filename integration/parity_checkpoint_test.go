package integration

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/containerd/containerd/api/services/tasks/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// withoutCRIU stands in for the runtime's checkpoint and restore, which need a
// CRIU that suits the kernel. Its restore runs the container afresh.
const withoutCRIU = recordCalls + `
for argument; do
	case $previous in --root) root=$argument ;; --bundle) bundle=$argument ;; --pid-file) pidfile=$argument ;; --work-path) work=$argument ;; esac
	previous=$argument
done
case $verb:$id in
checkpoint:broken) mkdir -p "$work"; echo 'the reason' >"$work/dump.log"; echo 'criu failed' >&2; exit 1 ;;
restore:broken-*) exit 1 ;;
checkpoint:*) exit 0 ;;
restore:*) exec "$runtime" --root "$root" run --detach --bundle "$bundle" --pid-file "$pidfile" "$id" ;;
esac`

// requestCheckpoint goes to the service, since the client's helpers insist on runc's runtime name.
func requestCheckpoint(f *harness.Fixture, id string, options *runcoptions.CheckpointOptions) error {
	packed, err := typeurl.MarshalAnyToProto(options)
	f.Must(err)
	_, err = f.Client.TaskService().Checkpoint(f.Ctx, &tasks.CheckpointTaskRequest{ContainerID: id, Options: packed})
	return err
}

func TestParityCheckpointAndRestore(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{RuntimeWrapper: withoutCRIU})
	switches := []string{"--tcp-established", "--ext-unix-sk", "--shell-job", "--file-locks"}

	run("checkpoint with no options", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "plain", Steps: "pause"}, nil)
		f.Must(requestCheckpoint(f, "plain", &runcoptions.CheckpointOptions{ImagePath: "/run/image"}))
		call := recordedCall(f, "checkpoint", "plain")
		assert.Equal(t, "/run/image", call.value("--image-path"))
		assert.NotEmpty(t, call.value("--work-path"))
		assert.Contains(t, call, "--leave-running")
		for _, flag := range switches {
			assert.NotContains(t, call, flag)
		}
		assert.Equal(t, containerd.Running, f.Status(task).Status)
	})
	run("checkpoint with every option", func(t *testing.T, f *harness.Fixture) {
		f.Run(harness.Container{ID: "full", Steps: "pause"}, nil)
		f.Must(requestCheckpoint(f, "full", &runcoptions.CheckpointOptions{
			Exit: true, OpenTcp: true, ExternalUnixSockets: true, Terminal: true, FileLocks: true,
			EmptyNamespaces: []string{"network"}, ImagePath: "/run/image", WorkPath: "/run/work", ParentPath: "../parent",
		}))
		call := recordedCall(f, "checkpoint", "full")
		assert.Subset(t, call, switches)
		assert.NotContains(t, call, "--leave-running")
		for flag, want := range map[string]string{"--image-path": "/run/image", "--work-path": "/run/work", "--parent-path": "../parent", "--empty-ns": "network"} {
			assert.Equal(t, want, call.value(flag), flag)
		}
	})
	run("a failed checkpoint leaves the task running, and CRIU's log", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "broken", Steps: "pause"}, nil)
		err := requestCheckpoint(f, "broken", &runcoptions.CheckpointOptions{ImagePath: "/run/image"})
		require.ErrorContains(t, err, "criu failed")
		path := regexp.MustCompile(`/\S*dump\.log`).FindString(err.Error())
		require.NotEmpty(t, path, "%v names no log", err)
		f.Must(f.Do(func() error {
			log, err := os.ReadFile(path)
			assert.Equal(t, "the reason\n", string(log))
			return err
		}))
		assert.Equal(t, containerd.Running, f.Status(task).Status)
	})
	run("restore happens at Start", func(t *testing.T, f *harness.Fixture) {
		var out harness.Buffer
		image, work := filepath.Join(f.Dir, "image"), filepath.Join(f.Dir, "work")
		task := f.Create(harness.Container{ID: "restored", Steps: "echo back await go exit 7"}, f.Streams(nil, &out, &out),
			asTaskOptions(&runcoptions.Options{CriuImagePath: image, CriuWorkPath: work}))
		assert.Zero(t, task.Pid())
		assert.Equal(t, containerd.Created, f.Status(task).Status)
		assert.Empty(t, sharedText(f, "call-create-restored")+sharedText(f, "call-restore-restored"))

		f.Must(task.Start(f.Ctx))
		call := recordedCall(f, "restore", "restored")
		assert.Equal(t, image, call.value("--image-path"))
		assert.Equal(t, work, call.value("--work-path"))
		assert.Contains(t, call, "--detach")
		assert.Regexp(t, " --?no-subreaper ", strings.Join(call, " "))
		assert.True(t, f.Alive(int(task.Pid())))
		_, err := task.Metrics(f.Ctx)
		f.Must(err)
		f.Must(f.Trigger("go"))
		assert.EqualValues(t, 7, f.Wait(task).Code)
		f.Delete(task)
		assert.Equal(t, "back\n", out.String())
	})
	run("a failed restore can be deleted", func(t *testing.T, f *harness.Fixture) {
		task := f.Create(harness.Container{ID: "broken-restore", Steps: "pause"}, nil, asTaskOptions(&runcoptions.Options{CriuImagePath: "/run/image"}))
		require.ErrorContains(t, task.Start(f.Ctx), "OCI runtime restore failed")
		f.Delete(task)
	})
}
