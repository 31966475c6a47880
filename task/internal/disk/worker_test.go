package disk

import (
	"encoding/json"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) {
	if !slices.Contains(os.Args, WorkerAction) {
		m.Run()
	} else if err := RunWorker(); err != nil {
		panic(err)
	}
}

func errorOf[T any](_ T, err error) error { return err }

// The test stands in for the worker of an earlier server, which is stuck with the lock.
func TestOperationWaitsForAnEarlierWorkerAndHoldsUpOnlyItsOwnArea(t *testing.T) {
	task, client := newRun(t), new(Client)
	file := task.Bundle.Private("file")
	write := WriteFile{file, []byte("first")}
	unlock := (&work{Task: &task}).lockArea(inBundle)

	_, err := Await(t.Context(), client, &task, Env{}, write, UntilStalled)
	require.ErrorIs(t, err, ErrStalled)
	write.Data = []byte("second")
	_, err = Await(t.Context(), client, &task, Env{}, write, UntilStalled)
	require.ErrorIs(t, err, ErrStalled)
	_, err = Await(t.Context(), client, &task, Env{}, CreateLog{task.Bundle.Join("log")}, UntilDone)
	require.NoError(t, err)
	assert.NoFileExists(t, file)

	unlock()
	_, err = Await(t.Context(), client, &task, Env{}, SaveManifest{}, UntilDone)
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

	perform := func(op any) error {
		encoded, err := json.Marshal(op)
		require.NoError(t, err)
		return errorOf((&work{Task: &task}).perform(kindOf(op), encoded, socket))
	}
	require.Error(t, perform(WriteFile{Path: late}))
	require.NoError(t, perform(Remove{[]string{old}}))
	assert.NoFileExists(t, late)
	assert.NoFileExists(t, old)
}

func TestPanicInTheWorkerFailsOnlyItsOperation(t *testing.T) {
	task, client := newRun(t), new(Client)
	_, err := Await(t.Context(), client, &task, Env{}, Upkeep{}, UntilDone) // The task has no ledger.
	require.ErrorContains(t, err, "recovered from a panic")
	_, err = Await(t.Context(), client, &task, Env{}, SaveManifest{}, UntilDone)
	require.NoError(t, err)
}
