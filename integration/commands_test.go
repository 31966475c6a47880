package integration

import (
	"encoding/json"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

func TestInfoAndVersion(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	given := &options.Options{NoNewKeyring: true}
	info, err := f.Client.RuntimeInfo(f.Ctx, version.RuntimeName, given)
	f.Must(err)
	assert.Equal(t, version.RuntimeName, info.Name)
	assert.True(t, proto.Equal(given, info.Options.(proto.Message)), "the options came back as %v", info.Options)
	var want features.Features
	f.Must(json.Unmarshal([]byte(f.Output("runc", "features")), &want))
	wantJSON, err := typeurl.MarshalAny(&want)
	f.Must(err)
	gotJSON, err := typeurl.MarshalAny(info.Features)
	f.Must(err)
	assert.JSONEq(t, string(wantJSON.GetValue()), string(gotJSON.GetValue()))

	require.NotEmpty(t, info.Version.Version)
	for _, command := range [][2]string{{version.ShimBinary, "-version"}, {version.ShimBinary, "-v"}, {version.KeeperBinary, "-version"}} {
		out := f.Output(command[0], command[1])
		assert.Contains(t, out, command[0])
		assert.Contains(t, out, info.Version.Version)
		assert.Contains(t, out, info.Version.Revision)
	}

	f.Must(f.WrapRuntime("exit 1"))
	info, err = f.Client.RuntimeInfo(f.Ctx, version.RuntimeName, nil)
	f.Must(err)
	assert.Nil(t, info.Features)
}

// shimDelete prepares "shim delete" as containerd runs it, in a bundle.
func shimDelete(f *harness.Fixture, id, bundle string) *harness.Cmd {
	return f.Command(f.Ctx, "sh", "-c", `cd "$0" && exec "$@"`, bundle,
		version.ShimBinary, "-namespace", f.Namespace, "-address", f.Address(), "-id", id, "-bundle", bundle, "delete")
}

func deleteResponse(f *harness.Fixture, cmd *harness.Cmd) (pid uint32, exit harness.Exit) {
	f.T.Helper()
	out, err := cmd.Output()
	f.Must(err)
	var response taskapi.DeleteResponse
	f.Must(proto.Unmarshal(out, &response))
	return response.Pid, harness.NewExit(response.ExitStatus, response.ExitedAt.AsTime())
}

func TestShimDeleteReportsTheRealExit(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "exited", Steps: "exit 42"}, nil)
	want := f.Wait(task)
	f.Down(syscall.SIGKILL)
	for range 2 {
		pid, exit := deleteResponse(f, shimDelete(f, "exited", f.Bundle("exited")))
		assert.Equal(t, task.Pid(), pid)
		assert.Equal(t, want, exit)
	}
	requireRecorded(f, f.Record("exited"), task, want)
}

func TestShimDeleteKillsBeforeItReports(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "running", Pod: "pod", Steps: "pause"}, nil)
	neighbour := f.Run(harness.Container{ID: "neighbour", Pod: "pod", Steps: "pause"}, nil)
	f.Down(syscall.SIGKILL)

	before := time.Now()
	pid, exit := deleteResponse(f, shimDelete(f, "running", f.Bundle("running")))
	assert.False(t, f.Alive(int(task.Pid())))
	assert.Equal(t, task.Pid(), pid)
	assert.EqualValues(t, 137, exit.Code)
	span{before, time.Now()}.check(t, exit.At)
	requireRecorded(f, f.Record("running"), task, exit)
	f.Up()
	requireRunning(f, neighbour)
}

// containerd runs it after every Delete, by when the ID and the bundle's path may belong to a new task.
func TestLateShimDeleteSparesTheNextRun(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	first := f.Run(harness.Container{ID: "used", Steps: "await go exit 1"}, nil)
	late := shimDelete(f, "used", f.Bundle("used"))
	script := slices.Index(late.Args, "-c") + 1
	late.Args[script] = strings.Replace(late.Args[script], "&&", `&& echo >>"$shared/in-bundle" && `+awaitShared("delete")+" &&", 1)
	late.Env = append(late.Env, "shared="+f.SharedDir())
	done := inBackground(func() error { return errorOf(late.Output()) })
	f.AwaitMark("in-bundle")
	endNow(f, "go")
	requireExit(f, first, 1)
	f.Must(f.RemoveContainers(f.Ctx))

	second := f.Run(harness.Container{ID: "used", Steps: "await again exit 2"}, nil)
	f.Must(f.Trigger("delete"))
	f.Must(done())
	requireRunning(f, second)
	requireExecExit(f, second, f.Exec(second, "exec", "exit 3", nil), 3)
	endNow(f, "again")
	requireExit(f, second, 2)
}
