package integration

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

func TestKeeperTakesItsRulesFromTheServer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.holdTask()
	k.welcome(nil) // as from a server of version 1, which leaves the keeper's own
	client := dialRaw(f, k.socket)
	client.request("Connect", nil)
	client.request("Pids", nil)
	assert.Equal(t, codes.NotFound, client.responseCode())
	client.request("Shutdown", nil)
	assert.Equal(t, codes.OK, client.responseCode())
	assert.Equal(t, "Connect", awaitReport[*wire.Call](k).Method)

	k.welcome([]wire.MethodRule{{Method: "Farewell", EndsConnection: true}, {Method: "Second", OnlyAfter: "Shutdown", Alias: "Renamed"}})
	client = dialRaw(f, k.socket)
	for _, names := range [][2]string{{"Shutdown", "Shutdown"}, {"Second", "Renamed"}, {"Second", "Second"}} {
		client.request(names[0], nil)
		assert.Equal(t, names[1], awaitReport[*wire.Call](k).Method)
	}
	client.request("Farewell", nil)
	assert.Equal(t, codes.OK, client.responseCode())
}

func TestKeeperMakesItsSocketAgainButTakesNoOthers(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.holdTask()
	k.welcome(wire.TaskRules())
	requireServes := func() {
		t.Helper()
		client := dialRaw(f, k.socket)
		client.request("Shutdown", nil)
		require.Equal(t, codes.OK, client.responseCode())
	}

	f.Must(os.RemoveAll(filepath.Dir(k.socket)))
	require.Equal(t, &wire.Result{}, k.order(&wire.Relisten{}))
	requireServes()

	f.Must(os.Remove(k.socket))
	k.reconnect()
	k.welcome(wire.TaskRules())
	f.Eventually("the socket is back", func() bool { return errorOf(os.Stat(k.socket)) == nil })
	require.Equal(t, &wire.Result{}, k.order(&wire.Relisten{}))
	requireServes()

	f.Must(os.Remove(k.socket))
	other, err := unixsock.Listen(k.socket)
	f.Must(err)
	defer other.Close()
	theirs := stat(f, k.socket)
	assert.Contains(t, k.order(&wire.Relisten{}).Message, "another process listens")
	k.send(&wire.Commit{Records: []wire.Record{{Key: "task"}}})
	f.Must(f.AwaitEnd(f.Ctx, k.pid))
	assert.True(t, os.SameFile(theirs, stat(f, k.socket)))
}

func TestKeeperWithALargeStateAttaches(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.holdTask() // an empty keeper would leave if the commit were slow to build
	// There is no Welcome, after which the keeper would hang up on a test that is silent while it reads so much.
	const records, calls = 100, 8
	// One commit, as a server of version 1 would send it.
	commit, value := new(wire.Commit), make([]byte, 1<<20)
	for i := range records {
		commit.Records = append(commit.Records, wire.Record{Key: fmt.Sprint(i), Value: value})
	}
	k.send(commit)
	client := dialRaw(f, k.socket)
	for range calls {
		client.request("Exec", wrapperspb.Bytes(make([]byte, 3<<20)))
		awaitReport[*wire.Call](k)
	}
	k.sync()
	assert.Equal(t, 1+records+calls, len(k.reconnect()))
}

func TestKeeperKeepsAClientThatReadsLate(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.holdTask()
	response, err := proto.Marshal(&ttrpc.Response{Payload: make([]byte, 2<<20)})
	f.Must(err)
	k.send(&wire.Commit{Answers: []wire.Answer{{Method: "State", Response: response}}})
	k.welcome(wire.TaskRules())

	const requests = 64
	late := dialRaw(f, k.socket)
	for range requests {
		late.request("State", nil)
	}
	other := dialRaw(f, k.socket)
	other.request("State", nil)
	require.Equal(t, codes.OK, other.responseCode())
	for range requests {
		require.Equal(t, codes.OK, late.responseCode())
	}
}

func TestKeeperReturnsTheLogOfARuntimeThatSucceeds(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.welcome(wire.TaskRules())
	run := k.shell(k.openCall(), "warn", "head -c 1000000 /dev/zero >log; echo warning >>log")
	run.LogFile = filepath.Join(f.SharedDir(), "log")
	result := k.order(run)
	assert.Zero(t, result.WaitStatus)
	assert.True(t, bytes.HasSuffix(result.Log, []byte("warning\n")))
	assert.LessOrEqual(t, len(result.Log), 64<<10)
	assert.NoFileExists(t, run.LogFile)
}

func TestInterruptedRunSparesHooksAndInterruptedLaunchDoesNot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.welcome(wire.TaskRules())
	call := k.openCall()
	const hook = `(until [ -e go ]; do sleep 0.05; done; echo >>%[1]s-survived) & echo $! >%[1]s-hook; echo >>%[1]s; wait`
	interrupt := func(name string, order wire.Message) {
		t.Helper()
		result := k.begin(order)
		f.AwaitMark(name)
		k.send(&wire.Interrupt{Call: call})
		require.Equal(t, wire.FaultInterrupted, result().Fault)
	}
	interrupt("run", k.shell(call, "run", fmt.Sprintf(hook, "run")))
	interrupt("launch", &wire.Launch{Run: *k.shell(call, "launch", fmt.Sprintf(hook, "launch")), Process: "p"})

	f.Must(f.AwaitEnd(f.Ctx, sharedPid(f, "launch-hook")))
	require.True(t, f.Alive(sharedPid(f, "run-hook")))
	f.Must(f.Trigger("go"))
	f.AwaitMark("run-survived")
}

func TestStalledJournalHoldsNoExitOrSignalUp(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.welcome(wire.TaskRules())
	call := k.openCall()
	// Opening a FIFO waits for its other end, as a write waits for a frozen disk.
	journal, sample := newFIFO(f, "journal"), newFIFO(f, "sample")
	stalled := k.launchOf(call, "stalled")
	stalled.Journal = journal.path
	for _, launch := range []*wire.Launch{stalled, k.launchOf(call, "other")} {
		require.NotZero(t, k.order(launch).Pid)
	}
	k.send(&wire.Sample{Process: "stalled", Files: []string{sample.path}})

	for _, name := range []string{"stalled", "other"} {
		k.send(&wire.Signal{Process: name, Signal: uint32(unix.SIGKILL)})
		exited := awaitReport[*wire.Exited](k)
		assert.Equal(t, name, exited.Process)
		assert.EqualValues(t, unix.SIGKILL, exited.WaitStatus)
	}
	assert.Equal(t, "fine\n", string(k.order(k.shell(call, "run", "echo fine")).Output))

	// The journal is written when its disk is back.
	reader := journal.open(os.O_RDWR)
	assert.Contains(t, string(readBytes(f, reader, 18)), "stalled")
}

func TestProgramThatCannotBeOpenedHoldsNoOtherUp(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.welcome(wire.TaskRules())
	call := k.openCall()
	// A write lease makes every open of the file wait, as a hung network file system does.
	path := filepath.Join(f.BinDir(), "leased")
	f.Must(harness.InstallScript("exit 0", path))
	program, err := os.Open(path)
	f.Must(err)
	defer program.Close()
	lease := func() int {
		kind, err := unix.FcntlInt(program.Fd(), unix.F_GETLEASE, 0)
		f.Must(err)
		return kind
	}
	f.Eventually("the lease is granted", func() bool { return errorOf(unix.FcntlInt(program.Fd(), unix.F_SETLEASE, unix.F_WRLCK)) == nil })

	blocked := k.begin(&wire.Run{Call: call, Step: "blocked", Path: path})
	f.Eventually("an open waits", func() bool { return lease() != unix.F_WRLCK })
	f.Must(k.link.SetDeadline(time.Now().Add(harness.Scaled(deleteDeadline))))
	assert.Equal(t, "fine\n", string(k.order(k.shell(0, "", "echo fine")).Output))
	k.send(&wire.Interrupt{Call: call})
	assert.Equal(t, wire.FaultInterrupted, blocked().Fault)
}

func TestKeeperKeepsNoExecutableOfAProcessThatIsNotTheServer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.welcome(wire.TaskRules())
	bystander := stat(f, f.ProcPath(1, "exe"))
	descriptors, err := filepath.Glob(f.ProcPath(k.pid, "fd/*"))
	f.Must(err)
	require.NotEmpty(t, descriptors)
	for _, path := range descriptors {
		if held, err := os.Stat(path); err == nil {
			assert.False(t, os.SameFile(bystander, held), path)
		}
	}
}

func TestStateIsAnsweredAlthoughALiveServerClosesTheConnection(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	k.holdTask()
	client := dialRaw(f, k.socket)
	f.Must(client.SetDeadline(time.Now().Add(harness.Scaled(stateDeadline))))
	client.request("State", nil)
	call := awaitReport[*wire.Call](k)
	for range 3 {
		k.welcome(wire.TaskRules())
		k.reconnect()
	}
	k.send(&wire.Commit{Call: call.ID})
	assert.Equal(t, codes.OK, client.responseCode())
}

func TestKeeperLeavesAServerThatCannotFinishDying(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	k := startLoneKeeper(f)
	// This process will wait for the lock of a pipe, which not even SIGKILL ends.
	unread, pipe, err := os.Pipe()
	f.Must(err)
	defer unread.Close()
	defer pipe.Close()
	start := func(steps ...string) (kill func()) {
		cmd := f.Command(f.Ctx, harness.Workload(), steps...)
		cmd.Stdout = pipe
		f.Must(cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() })
		return func() { _ = cmd.Process.Kill() }
	}
	defer start("splice", "1")()
	awaitSplices(f, 1)
	kill := start("echo", "undying")
	defer kill()
	var pid int
	f.Eventually("the write blocks", func() bool {
		for _, p := range f.Processes() {
			threads, _ := filepath.Glob(f.ProcPath(p.Pid, "task/*/syscall"))
			for _, thread := range threads {
				call, _ := os.ReadFile(thread)
				if len(p.Args) == 3 && p.Args[2] == "undying" && bytes.HasPrefix(call, fmt.Append(nil, unix.SYS_WRITE, " 0x1 ")) {
					pid = p.Pid
				}
			}
		}
		return pid != 0
	})
	k.send(&wire.Welcome{Pid: uint32(pid), Rules: wire.TaskRules()})
	k.holdTask()
	kill()

	call := k.openCall()
	k.awaitHangUp()
	require.True(t, f.Alive(pid))
	assert.Contains(t, k.reconnect(), &wire.Call{ID: call, Service: "containerd.task.v3.Task", Method: "Create", Crashes: 1})
}

func TestKeeperReplacesAServerThatHasNoSocket(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	old := f.Run(harness.Container{ID: "old", Steps: "pause"}, nil)
	f.AwaitEvent(topicStart, "old", "")
	// Stopped, the server cannot repair the socket itself. Nor can the old keeper replace it first.
	server, oldKeeper := serverPid(f), keeperPid(f, "old")
	suspend(f, oldKeeper)
	suspend(f, server)
	f.Must(os.Remove(f.HostPath(f.ServerSockets()[0])))

	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "new", Steps: "exit 7"})
	f.Must(err)
	task, err := container.NewTask(within(f, harness.Patience()/2), cio.NullIO)
	f.Must(err)
	f.Must(f.Signal(oldKeeper, syscall.SIGCONT))
	f.Must(task.Start(f.Ctx))
	requireExit(f, task, 7)
	assert.False(t, f.Alive(server))
	requireRunning(f, old)
}

func TestCreateNamesTheCauseWhenTheServersLockCannotBeHad(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	dir := serverDirOf(f, f.Address())
	lock, listener, err := dir.Claim()
	f.Must(err)
	defer lock.Close()
	f.Must(listener.Close())
	f.Must(f.Mount(string(dir), string(dir), "", syscall.MS_BIND, "")) // so that the keeper cannot replace it

	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "refused", Steps: "exit 0"})
	f.Must(err)
	_, err = container.NewTask(within(f, harness.Patience()/2), cio.NullIO)
	require.ErrorContains(t, err, "holds the server's lock but does not serve: replace "+string(dir))
	f.Must(lock.Close())
	requireHealthy(f, "next")
}
