package disk

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The test stands in for the worker of an earlier server, which is stuck with the lock.
func TestOperationWaitsForAnEarlierWorkerAndHoldsUpOnlyItsOwnArea(t *testing.T) {
	task, client := newRun(t), new(Client)
	file := task.Bundle.Private("file")
	write := Op{Verb: WriteFile, Task: task, Paths: []string{file}, Data: []byte("first")}
	unlock := lock(task.LockFile, write.Queue())

	_, err := client.Await(t.Context(), write, UntilStalled)
	require.ErrorIs(t, err, ErrStalled)
	write.Data = []byte("second")
	_, err = client.Await(t.Context(), write, UntilStalled)
	require.ErrorIs(t, err, ErrStalled)
	_, err = client.Await(t.Context(), Op{Verb: CreateLog, Task: task, Paths: []string{task.Bundle.Join("log")}}, UntilDone)
	require.NoError(t, err)
	assert.NoFileExists(t, file)

	unlock()
	_, err = client.Await(t.Context(), Op{Verb: SaveManifest, Task: task}, UntilDone)
	require.NoError(t, err)
	content, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Equal(t, "second", string(content))
	assert.False(t, client.Busy())
}

func TestOnlyCleanUpsBeginAfterTheServersDeath(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	require.NoError(t, unix.Close(pair[0]))
	socket := os.NewFile(uintptr(pair[1]), "client")
	defer socket.Close()
	task := newRun(t)
	old, late := task.Bundle.Join("old"), task.Bundle.Join("late")
	require.NoError(t, os.WriteFile(old, nil, 0o600))

	require.Error(t, perform(&Op{Verb: WriteFile, Task: task, Paths: []string{late}}, new(Result), socket))
	require.NoError(t, perform(&Op{Verb: Remove, Task: task, Paths: []string{old}}, new(Result), socket))
	assert.NoFileExists(t, late)
	assert.NoFileExists(t, old)
}

func TestPanicInTheWorkerFailsOnlyItsOperation(t *testing.T) {
	task, client := newRun(t), new(Client)
	_, err := client.Await(t.Context(), Op{Verb: WriteFile, Task: task}, UntilDone) // it has no path
	require.ErrorContains(t, err, "recovered from a panic")
	_, err = client.Await(t.Context(), Op{Verb: SaveManifest, Task: task}, UntilDone)
	require.NoError(t, err)
}
