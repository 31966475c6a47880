package filelock

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func openTwice(t *testing.T) (a, b *os.File) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "lock")
	open := func() *os.File {
		f, err := os.Create(path)
		require.NoError(t, err)
		t.Cleanup(func() { _ = f.Close() })
		return f
	}
	return open(), open()
}

func TestOnlySharedLocksGoTogether(t *testing.T) {
	a, b := openTwice(t)
	require.NoError(t, Lock(a, Shared))
	assert.ErrorIs(t, TryLock(b, Exclusive), ErrLocked)
	assert.NoError(t, TryLock(b, Shared))
	Unlock(a)
	assert.NoError(t, TryLock(b, Exclusive))
}

func TestLockPathHoldsUntilUnlock(t *testing.T) {
	a, b := openTwice(t)
	unlock, err := LockPath(a.Name())
	require.NoError(t, err)
	assert.ErrorIs(t, TryLock(b, Shared), ErrLocked)
	unlock()
	assert.NoError(t, TryLock(b, Shared))

	_, err = LockPath(a.Name() + ".absent")
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestBytesAreLockedApart(t *testing.T) {
	a, b := openTwice(t)
	require.NoError(t, LockByte(a, 1<<40))
	assert.ErrorIs(t, TryLockByte(b, 1<<40), ErrLocked)
	assert.NoError(t, TryLockByte(b, 1<<40+1))
	UnlockByte(a, 1<<40)
	assert.NoError(t, TryLockByte(b, 1<<40))
}
