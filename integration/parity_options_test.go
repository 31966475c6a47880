package integration

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// asTaskOptions sends options as the task's own, which replace its container's.
func asTaskOptions(options *runcoptions.Options) containerd.NewTaskOpts {
	return func(_ context.Context, _ *containerd.Client, info *containerd.TaskInfo) error {
		info.Options = options
		return nil
	}
}

func TestParityEveryOptionInEveryForm(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{RuntimeWrapper: recordCalls})

	// Each form returns the container's options and the task's.
	for name, form := range map[string]func(*harness.Fixture, *runcoptions.Options, []byte) (any, []containerd.NewTaskOpts){
		"runc-type": func(_ *harness.Fixture, o *runcoptions.Options, _ []byte) (any, []containerd.NewTaskOpts) {
			return o, nil
		},
		"task-options": func(_ *harness.Fixture, o *runcoptions.Options, _ []byte) (any, []containerd.NewTaskOpts) {
			return nil, []containerd.NewTaskOpts{asTaskOptions(o)}
		},
		"config-body": func(_ *harness.Fixture, _ *runcoptions.Options, toml []byte) (any, []containerd.NewTaskOpts) {
			return &runtimeoptions.Options{ConfigBody: toml}, nil
		},
		"config-path": func(f *harness.Fixture, _ *runcoptions.Options, toml []byte) (any, []containerd.NewTaskOpts) {
			path := filepath.Join(f.Dir, "options.toml")
			f.Must(os.WriteFile(path, toml, 0o600))
			return &runtimeoptions.Options{ConfigPath: path}, nil
		},
		"settings-file": func(f *harness.Fixture, _ *runcoptions.Options, toml []byte) (any, []containerd.NewTaskOpts) {
			f.Must(os.WriteFile(f.SettingsPath(), toml, 0o600))
			f.T.Cleanup(func() { f.Must(os.WriteFile(f.SettingsPath(), nil, 0o600)) })
			return nil, nil
		},
	} {
		run(name, func(t *testing.T, f *harness.Fixture) {
			o := &runcoptions.Options{
				BinaryName: "runtime-" + name, Root: "/run/root-" + name, ShimCgroup: "/shims-" + name,
				SystemdCgroup: true, NoPivotRoot: true, NoNewKeyring: true, IoUid: 1234, IoGid: 5678,
			}
			toml := fmt.Appendf(nil, "BinaryName = %q\nRoot = %q\nShimCgroup = %q\n"+
				"SystemdCgroup = true\nNoPivotRoot = true\nNoNewKeyring = true\nIoUid = 1234\nIoGid = 5678\n", o.BinaryName, o.Root, o.ShimCgroup)
			// The streams' owners are noted here, since runc then gives them to the container's user.
			script := `owners=$(stat -L -c %u:%g /proc/$$/fd/1 /proc/$$/fd/2); echo $owners >>` + filepath.Join(f.SharedDir(), o.BinaryName) + `; exec runc "$@"`
			f.Must(harness.InstallScript(script, filepath.Join(f.BinDir(), o.BinaryName)))
			hierarchy := "/sys/fs/cgroup/memory"
			if f.CgroupV2() {
				hierarchy = "/sys/fs/cgroup"
			}
			f.Must(os.Mkdir(f.HostPath(hierarchy+o.ShimCgroup), 0o755))

			options, taskOpts := form(f, o, toml)
			task := f.Run(harness.Container{ID: name, Steps: "pause", RuntimeOptions: options}, f.Streams(nil, &harness.Buffer{}, &harness.Buffer{}), taskOpts...)
			exec := f.Exec(task, "e", "pause", f.Streams(nil, &harness.Buffer{}, &harness.Buffer{}))
			assert.Subset(t, recordedCall(f, "create", name), []string{"--no-pivot", "--no-new-keyring"})
			assert.Contains(t, procText(f, shimPidOf(f, name), "cgroup")+"\n", o.ShimCgroup+"\n")
			assert.Equal(t, 2, strings.Count(sharedText(f, o.BinaryName), "1234:5678 1234:5678\n"), "owners of the streams of create and exec")

			f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
			f.Wait(task)
			f.Delete(exec)
			f.Delete(task)
			verbs := []string{"create", "start", "exec", "delete"}
			for _, verb := range verbs {
				call := recordedCall(f, verb, name)
				assert.Equal(t, o.Root+"/test", call.value("--root"), verb)
				assert.Contains(t, call, "--systemd-cgroup", verb)
			}
			assert.GreaterOrEqual(t, f.Marks(o.BinaryName), len(verbs), "calls of BinaryName")
			assert.NoDirExists(t, f.HostPath(o.Root+"/test/"+name))
		})
	}

	run("none", func(t *testing.T, f *harness.Fixture) {
		f.Create(harness.Container{ID: "none", Steps: "pause"}, nil)
		call := recordedCall(f, "create", "none")
		assert.Equal(t, "/run/containerd/runc/test", call.value("--root"))
		assert.Empty(t, sharedText(f, "call-features-features"), "containerd had to ask -info for the mount capabilities")
		for _, flag := range []string{"--systemd-cgroup", "--no-pivot", "--no-new-keyring"} {
			assert.NotContains(t, call, flag)
		}
	})
}

func TestParitySystemdDriverIsInferred(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{RuntimeWrapper: recordCalls})
	for name, tc := range map[string]struct {
		cgroup, settings string
		options          any
		systemd          bool
	}{
		"slice":           {cgroup: "system.slice:nerdctl:slice", systemd: true},
		"path":            {cgroup: "/test/path"},
		"path-with-colon": {cgroup: "/test/a:b:c"},
		"off-in-options":  {cgroup: "system.slice:nerdctl:options", options: &runtimeoptions.Options{ConfigBody: []byte("SystemdCgroup = false")}},
		"off-in-settings": {cgroup: "system.slice:nerdctl:settings", settings: "systemd_cgroup = false"},
	} {
		run(name, func(t *testing.T, f *harness.Fixture) {
			f.Must(os.WriteFile(f.SettingsPath(), []byte(tc.settings), 0o600))
			task := f.Run(harness.Container{ID: name, Steps: "exit 0", RuntimeOptions: tc.options, Spec: []oci.SpecOpts{oci.WithCgroup(tc.cgroup)}}, nil)
			f.Wait(task)
			f.Delete(task)
			for _, verb := range []string{"create", "delete"} {
				assert.Equal(t, tc.systemd, strings.Contains(sharedText(f, "call-"+verb+"-"+name), "--systemd-cgroup"), verb)
			}
		})
	}
}

func TestParityUserNamespace(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	const root = 100000
	rootfs := filepath.Join(f.Dir, "rootfs")
	f.Must(os.Mkdir(rootfs, 0o755))
	f.Must(os.Chown(rootfs, root, root))
	f.Must(harness.Install(harness.Workload(), filepath.Join(rootfs, "workload")))
	mapping := []specs.LinuxIDMapping{{HostID: root, Size: 65536}}
	spec := []oci.SpecOpts{oci.WithRootFSPath(rootfs), oci.WithUserNamespace(mapping, mapping)}

	// Only their owner can open the streams again, as programs that log to /dev/stdout do.
	const steps = "show /proc/self/uid_map mark ../dev/stdout"
	var out, execOut harness.Buffer
	task := f.Run(harness.Container{ID: "userns", Steps: steps + " await go exit 6", Spec: spec},
		f.Streams(nil, &out, &out), containerd.WithUIDOwner(root), containerd.WithGIDOwner(root))
	exec := f.Exec(task, "e", steps, f.Streams(nil, &execOut, &execOut))
	assert.Zero(t, f.Wait(exec).Code)
	f.Delete(exec)
	f.Must(f.Trigger("go"))
	assert.EqualValues(t, 6, f.Wait(task).Code)
	f.Delete(task)
	for _, got := range []string{out.String(), execOut.String()} {
		assert.Equal(t, []string{"0", "100000", "65536", "x"}, strings.Fields(got))
	}
}

func TestParityBadOptionsAreNamed(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	for i, tc := range []struct {
		options any
		want    string
	}{
		{&runtimeoptions.Options{ConfigBody: []byte("SystemCgroup = true")}, `unknown key "SystemCgroup"`},
		{&runtimeoptions.Options{ConfigPath: "/no/options.toml"}, "/no/options.toml"},
		{&runcoptions.Options{BinaryName: "no-such-runtime"}, "no-such-runtime"},
		{&runcoptions.Options{ShimCgroup: "/no-such-cgroup"}, "no-such-cgroup"},
		{&runcoptions.CheckpointOptions{Exit: true}, "CheckpointOptions"},
	} {
		err := refusal(f, harness.Container{ID: fmt.Sprint("bad", i), Steps: "pause", RuntimeOptions: tc.options}, cio.NullIO)
		assert.ErrorContains(t, err, tc.want)
	}
}
