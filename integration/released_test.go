//go:build released

package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// releasedVersion is what mk/released.mk stamps on the released programs.
const releasedVersion = "released"

// releasedPath names a file in the built source tree of the release.
func releasedPath(t testing.TB, elements ...string) string {
	dir := os.Getenv("SANDBOX_TEST_RELEASED_DIR")
	require.NotEmpty(t, dir, `run these tests with "make test-released"`)
	return filepath.Join(append([]string{dir}, elements...)...)
}

// releasedNode returns a node on which the release is installed.
func releasedNode(t *testing.T) *harness.Fixture {
	return parallelNode(t, harness.Options{PrivateShim: true, ShimDir: releasedPath(t, "bin")})
}

func releasedCtl(f *harness.Fixture, args ...string) string {
	f.T.Helper()
	return f.Output(releasedPath(f.T, "bin", "sandboxctl"), args...)
}

// installOverRelease replaces the programs, and leaves the released server running.
func installOverRelease(f *harness.Fixture) {
	f.T.Helper()
	reinstall(f)
	f.Must(harness.Install(filepath.Join(harness.ShimDir(), "sandboxctl"), filepath.Join(f.BinDir(), "sandboxctl")))
}

func upgradeFromRelease(f *harness.Fixture) {
	f.T.Helper()
	require.Equal(f.T, releasedVersion, awaitServer(f).Server.Version)
	installOverRelease(f)
	f.Output("sandboxctl", "upgrade")
	requireServerRuns(f, stat(f, installedShim(f)))
}

func requireReleasedKeeper(f *harness.Fixture, group string, released bool) {
	f.T.Helper()
	for _, keeper := range awaitServer(f).Keepers {
		if keeper.Group == group {
			require.Equal(f.T, released, keeper.Version == releasedVersion, "the keeper of %s has version %s", group, keeper.Version)
			return
		}
	}
	require.Fail(f.T, "no keeper serves "+group)
}

// requireEveryCallWorks takes a new member of a pod through the Task API.
func requireEveryCallWorks(f *harness.Fixture, pod, id string) {
	f.T.Helper()
	var out, execOut harness.Buffer
	task := f.Run(harness.Container{ID: id, Pod: pod, Steps: "trap TERM 9 echo ready pause"}, f.Streams(nil, &out, nil))
	awaitOutput(f, &out, "ready\n")
	requireExecExit(f, task, f.Exec(task, "exec", "echo hello exit 3", f.Streams(nil, &execOut, nil)), 3)
	require.Equal(f.T, "hello\n", execOut.String())
	killed := f.Exec(task, "killed", "pause", nil)
	f.Must(killed.Kill(f.Ctx, syscall.SIGKILL))
	requireExecExit(f, task, killed, 137)

	f.Must(task.Pause(f.Ctx))
	require.Equal(f.T, containerd.Paused, f.Status(task).Status)
	f.Must(task.Resume(f.Ctx))
	f.Must(task.Update(f.Ctx, containerd.WithResources(&specs.LinuxResources{Pids: &specs.LinuxPids{Limit: new(int64(500))}})))
	f.Must(errorOf(task.Metrics(f.Ctx)))
	pids, err := task.Pids(f.Ctx)
	f.Must(err)
	require.Len(f.T, pids, 1)

	f.Must(task.Kill(f.Ctx, syscall.SIGTERM))
	requireExit(f, task, 9)
}

func TestReleasedPodsGoOnAfterAnUpgrade(t *testing.T) {
	f := releasedNode(t)
	running := f.Run(harness.Container{ID: "running", Pod: "old", Steps: "await go exit 42"}, nil)
	exec := f.Exec(running, "awaited", "await exec exit 43", nil)
	exitedExec := f.Exec(running, "exited", "exit 44", nil)
	addedExec, err := running.Exec(f.Ctx, "added", harness.ProcessSpec("exit 45"), unattended(cio.Config{}))
	f.Must(err)
	created := f.Create(harness.Container{ID: "created", Pod: "old", Steps: "exit 46"}, nil)
	paused := f.Run(harness.Container{ID: "paused", Pod: "old", Steps: "await resumed exit 47"}, nil)
	f.Must(paused.Pause(f.Ctx))
	exited := f.Run(harness.Container{ID: "exited", Pod: "old", Steps: "exit 48"}, nil)
	exit, execExit := f.Wait(exited), f.Wait(exitedExec)
	taskWait, execWait := beginWait(f, running), beginWait(f, exec)
	keeper := keeperPid(f, "old")

	upgradeFromRelease(f)
	requireReleasedKeeper(f, "old", true)
	requireEveryCallWorks(f, "old", "joins")
	requireEveryCallWorks(f, "new", "founds")
	assert.Equal(t, execExit, requireExecExit(f, running, exitedExec, 44))
	f.Must(addedExec.Start(f.Ctx))
	requireExecExit(f, running, addedExec, 45)

	// The only keeper is a released one, so that is what starts the next server.
	f.Eventually("the new pod's keeper leaves", func() bool { return len(f.Keepers()) == 1 })
	crashServer(f)
	requireServerRuns(f, stat(f, installedShim(f)))
	execWait.requirePending()
	endNow(f, "exec", exec).check(t, execWait.exit().At)
	requireExecExit(f, running, exec, 43)
	taskWait.requirePending()
	endNow(f, "go", running).check(t, taskWait.exit().At)

	f.AwaitEvent(topicExit, "running", "")
	f.Restart(syscall.SIGKILL)
	requireExit(f, running, 42)
	assert.Equal(t, exit, requireExit(f, exited, 48))
	f.Must(created.Start(f.Ctx))
	requireExit(f, created, 46)
	require.Equal(t, containerd.Paused, f.Status(paused).Status)
	f.Must(paused.Resume(f.Ctx))
	requireEveryCallWorks(f, "old", "joins-later")
	assert.Equal(t, keeper, keeperPid(f, "old"))
	endNow(f, "resumed", paused).check(t, requireExit(f, paused, 47).At)
}

func TestReleasedStreamsGoOnAfterAnUpgrade(t *testing.T) {
	f := releasedNode(t)
	s := startStreams(f)
	unread := newFIFO(f, "unread")
	talker := f.Run(harness.Container{ID: "talker", Steps: fmt.Sprintf("count 0 %d mark said await read exit 42", linesPerMiB)}, unread.asStdout())
	f.AwaitMark("said")
	s.exercise()

	upgradeFromRelease(f)
	s.exercise()
	assert.Positive(t, spooled(f))
	crashServer(f)
	s.exercise()
	f.Restart(syscall.SIGKILL)
	s.exercise()
	s.finish()
	requireNumbered(f, readBytes(f, unread.reader(), 1<<20), linesPerMiB)
	endNow(f, "read")
	requireExit(f, talker, 42)
}

func TestReleasedKeeperOpensEveryKindOfStreamForTheNewServer(t *testing.T) {
	f := releasedNode(t)
	// A task without a pod joins the keeper whose pod has its ID.
	for _, pod := range []string{"fifo", "logged", "filed", "cat", "terminal"} {
		f.Run(harness.Container{ID: "holds-" + pod, Pod: pod, Steps: "pause"}, nil)
	}
	upgradeFromRelease(f)
	s := startStreams(f)
	require.Len(t, f.Keepers(), 5)
	s.exercise()
	s.finish()
}

func TestReleasedExitAndEventsOutlastAnUpgradeWithContainerdDown(t *testing.T) {
	f := releasedNode(t)
	before := f.Run(harness.Container{ID: "before", Steps: "await before exit 42"}, nil)
	after := f.Run(harness.Container{ID: "after", Steps: "await after exit 43"}, nil)
	f.AwaitEvent(topicStart, "after", "")
	f.Down(syscall.SIGKILL)
	endedBefore := endNow(f, "before", before)
	f.Eventually("the event is queued", func() bool { return awaitServer(f).UndeliveredEvents > 0 })
	upgradeFromRelease(f)
	endedAfter := endNow(f, "after", after)
	f.Up()
	endedBefore.check(t, requireExit(f, before, 42).At)
	endedAfter.check(t, requireExit(f, after, 43).At)
}

func TestReleasedCallInFlightOutlastsAnUpgrade(t *testing.T) {
	t.Parallel()
	for _, verb := range []string{"create", "start", "exec", "pause", "delete"} {
		t.Run(verb, func(t *testing.T) {
			f := releasedNode(t)
			f.Must(f.WrapRuntime(`if [ "$verb" = ` + verb + ` ]; then echo >>"$shared/called"; ` + awaitShared("allowed") + `; fi`))
			container, err := f.NewContainer(f.Ctx, harness.Container{ID: "adopted", Steps: "pause"})
			f.Must(err)
			call := func(name string, call func() error) {
				t.Helper()
				done := inBackground(call)
				if name == verb {
					f.AwaitMark("called")
					upgradeFromRelease(f)
					f.Must(f.Trigger("allowed"))
				}
				f.Must(done())
			}

			var task containerd.Task
			call("create", func() (err error) {
				task, err = container.NewTask(f.Ctx, cio.NullIO)
				return err
			})
			call("start", func() error { return task.Start(f.Ctx) })
			exec, err := task.Exec(f.Ctx, "exec", harness.ProcessSpec("exit 3"), cio.NullIO)
			f.Must(err)
			call("exec", func() error { return exec.Start(f.Ctx) })
			requireExecExit(f, task, exec, 3)
			call("pause", func() error { return task.Pause(f.Ctx) })
			f.Must(task.Resume(f.Ctx))
			f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
			exit := requireStopped(f, task, 137)
			call("delete", func() error { return errorOf(task.Delete(f.Ctx)) })
			requireRecorded(f, f.Record("adopted"), task, exit)
			// containerd's clean-up after a Delete may call the runtime again.
			if verb != "delete" {
				assert.Equal(t, 1, f.Marks("called"), "the new server must adopt the runtime, not run it again")
			}
		})
	}
}

func TestReleasedKeeperThatIsKilledIsCleanedUp(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*harness.Fixture){
		"by the new server":      upgradeFromRelease,
		"by the released server": installOverRelease,
		// With the server stopped, the new "shim delete" is alone with the released bundle.
		"by shim delete": func(f *harness.Fixture) { installOverRelease(f); suspend(f, serverPid(f)) },
	} {
		t.Run(name, func(t *testing.T) {
			f := releasedNode(t)
			exited := f.Run(harness.Container{ID: "exited", Pod: "lost", Steps: "exit 42"}, nil)
			exit := f.Wait(exited)
			running := f.Run(harness.Container{ID: "running", Pod: "lost", Steps: "pause"}, nil)
			neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "await go exit 7"}, nil)
			f.Eventually("the ledger has the pid", func() bool { return f.Record("running").Pid != 0 })

			prepare(f)
			f.Must(f.Signal(keeperPid(f, "lost"), syscall.SIGKILL))
			f.Must(f.AwaitEnd(f.Ctx, int(running.Pid())))
			f.AwaitEvent(topicExit, "running", "")
			requireNoTrace(f, "running")
			requireNoTrace(f, "exited")
			assert.Equal(t, ledger.SourceShimLost, f.Record("running").Source)
			requireRecorded(f, f.Record("exited"), exited, exit)
			requireOnlyExit(f, exited, exit)
			endNow(f, "go")
			requireExit(f, neighbour, 7)
		})
	}
}

// Between an install and "sandboxctl upgrade", new keepers and commands meet the released server.
func TestReleasedServerServesNewPrograms(t *testing.T) {
	f := releasedNode(t)
	old := f.Run(harness.Container{ID: "old", Pod: "old", Steps: "await go exit 42"}, nil)
	installOverRelease(f)
	young := f.Run(harness.Container{ID: "young", Pod: "young", Steps: "await go exit 43"}, nil)
	requireReleasedKeeper(f, "young", false)
	requireEveryCallWorks(f, "old", "joins-old")
	requireEveryCallWorks(f, "young", "joins-young")
	s := startStreams(f)
	s.exercise()

	crashServer(f)
	f.Restart(syscall.SIGKILL)
	waiting := beginWait(f, young)
	s.exercise()
	assert.Equal(t, 7, statusByCtl(f).Tasks)
	assert.Contains(t, f.Output("sandboxctl", "doctor"), "run 'sandboxctl upgrade'")

	upgradeFromRelease(f)
	s.exercise()
	s.finish()
	endNow(f, "go", old, young).check(t, waiting.exit().At)
	requireExit(f, old, 42)
	requireExit(f, young, 43)
}

// The released sandboxctl reads the ledger through the released package ledger.
func TestReleasedSandboxctlReadsWhatTheNewShimWrites(t *testing.T) {
	f := releasedNode(t)
	requireExit(f, f.Run(harness.Container{ID: "old", Steps: "exit 41"}, nil), 41)
	straddles := f.Run(harness.Container{ID: "straddles", Steps: "await go exit 42"}, nil)
	upgradeFromRelease(f)
	endNow(f, "go")
	requireExit(f, straddles, 42)
	f.Wait(f.Run(harness.Container{ID: "undeleted", Steps: "exit 43"}, nil))
	signalled := f.Run(harness.Container{ID: "signalled", Steps: "pause"}, nil)
	f.Must(signalled.Kill(f.Ctx, syscall.SIGKILL))
	requireExit(f, signalled, 137)
	limit := []oci.SpecOpts{oci.WithMemoryLimit(32 << 20), oci.WithMemorySwap(32 << 20)}
	requireExit(f, f.Run(harness.Container{ID: "oom", Steps: "alloc 256", Spec: limit}, nil), 137)
	f.Must(errorOf(f.Create(harness.Container{ID: "unstarted", Steps: "pause"}, nil).Delete(f.Ctx, containerd.WithProcessKill)))
	f.Run(harness.Container{ID: "lost", Steps: "pause"}, nil)
	f.Must(f.Signal(keeperPid(f, "lost"), syscall.SIGKILL))
	f.AwaitEvent(topicExit, "lost", "")
	requireNoTrace(f, "lost")
	f.Run(harness.Container{ID: "running", Steps: "pause"}, nil)
	f.Eventually("the ledger has the start", func() bool { return !f.Record("running").StartedAt.IsZero() })

	assert.Equal(t, "41\n42\n43\n137\n137\n", releasedCtl(f, "wait", "old", "straddles", "undeleted", "signalled", "oom"))
	for _, id := range []string{"old", "straddles", "undeleted", "signalled", "oom", "unstarted", "lost"} {
		requireSameJSON(f, "exits", "--json", id)
	}
	f.Eventually("the node is at rest", func() bool { return len(f.Keepers()) == 2 && awaitServer(f).UndeliveredEvents == 0 })
	requireSameJSON(f, "status", "--json")
	assert.Contains(t, releasedCtl(f, "doctor"), "8 records, all readable")
	assert.Contains(t, releasedCtl(f, "upgrade"), "handed 2 keepers over")
}

// requireSameJSON checks that the new sandboxctl prints all that the released one does. It may print more.
func requireSameJSON(f *harness.Fixture, args ...string) {
	f.T.Helper()
	var released, current any
	f.Must(json.Unmarshal([]byte(releasedCtl(f, args...)), &released))
	f.Must(json.Unmarshal([]byte(f.Output("sandboxctl", args...)), &current))
	require.Subset(f.T, jsonLeaves("", current), jsonLeaves("", released), "sandboxctl %v", args)
}

func jsonLeaves(path string, value any) (leaves []string) {
	switch value := value.(type) {
	case map[string]any:
		for key, member := range value {
			leaves = append(leaves, jsonLeaves(path+"."+key, member)...)
		}
	case []any:
		for i, element := range value {
			leaves = append(leaves, jsonLeaves(fmt.Sprintf("%s[%d]", path, i), element)...)
		}
	default:
		leaves = []string{fmt.Sprintf("%s=%#v", path, value)}
	}
	return leaves
}

func TestReleasedFlagsAreStillKnown(t *testing.T) {
	f := parallelNode(t, harness.Options{NoContainerd: true})
	flag := regexp.MustCompile(`(?m)(?:^ +|, )(--?[a-z][a-z-]*)`)
	flagsOf := func(program string, args []string) (flags []string) {
		// The exit code of a request for help is not the same in all of the programs.
		help, _ := f.Command(f.Ctx, program, append(args, "--help")...).CombinedOutput()
		for _, match := range flag.FindAllStringSubmatch(string(help), -1) {
			flags = append(flags, match[1])
		}
		require.NotEmpty(t, flags, "%s %v: %s", program, args, help)
		return flags
	}
	for _, command := range []string{
		version.ShimBinary, version.KeeperBinary, "sandboxctl",
		"sandboxctl exits", "sandboxctl wait", "sandboxctl status", "sandboxctl upgrade", "sandboxctl doctor",
	} {
		words := strings.Fields(command)
		assert.Subset(t, flagsOf(words[0], words[1:]), flagsOf(releasedPath(t, "bin", words[0]), words[1:]), command)
	}
}

func TestReleasedSettingsAreStillKnown(t *testing.T) {
	manual, err := os.ReadFile(releasedPath(t, "docs", "settings.md"))
	require.NoError(t, err)
	load := func(content string) error {
		path := filepath.Join(t.TempDir(), "config.toml")
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		return errorOf(settings.Load(path))
	}
	examples := regexp.MustCompile("(?s)```toml\n(.*?)```").FindAllStringSubmatch(string(manual), -1)
	require.NotEmpty(t, examples)
	for _, example := range examples {
		assert.NoError(t, load(example[1]))
	}
	keys := regexp.MustCompile("(?m)^\\| `([a-z_]+)` \\|").FindAllStringSubmatch(string(manual), -1)
	require.NotEmpty(t, keys)
	for _, key := range keys {
		// No key takes a list, so a known one complains of its value.
		assert.ErrorContains(t, load(key[1]+" = []"), fmt.Sprintf("key %q: want", key[1]))
	}
}
