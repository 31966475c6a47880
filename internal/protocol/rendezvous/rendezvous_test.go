package rendezvous

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// No pid means that the server has left for good, so a handover must not show a gap.
func TestPidIsNeverAbsentBetweenAnnouncements(t *testing.T) {
	dir, _ := newDir(t)
	lock := claim(t, dir)
	require.NoError(t, Announce(lock, 1))
	var both errgroup.Group
	for _, step := range []func() error{
		func() error { return Announce(lock, 2) },
		func() error { _, err := dir.Pid(); return err },
	} {
		both.Go(func() (err error) {
			for i := 0; i < 20000 && err == nil; i++ {
				err = step()
			}
			return err
		})
	}
	require.NoError(t, both.Wait())
}

// newDir returns a server directory that does not exist yet, and its containerd's address.
func newDir(t *testing.T) (Dir, string) {
	address := filepath.Join(t.TempDir(), "containerd.sock")
	dir, err := For(address)
	require.NoError(t, err)
	return dir, address
}

func claim(t *testing.T, dir Dir) (lock *os.File) {
	t.Helper()
	lock, listener, err := dir.Claim()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = lock.Close(), listener.Close() })
	return lock
}

func TestDirectoriesThatAreSymbolicLinksAreNotUsed(t *testing.T) {
	for name, link := range map[string]func(Dir) string{"directory": func(d Dir) string { return string(d) }, "parent": Dir.parent} {
		t.Run(name, func(t *testing.T) {
			// The link leads to another containerd's live server.
			other, _ := newDir(t)
			require.NoError(t, Announce(claim(t, other), 7))
			dir, _ := newDir(t)
			require.NoError(t, os.MkdirAll(filepath.Dir(link(dir)), 0o700))
			require.NoError(t, os.Symlink(link(other), link(dir)))

			_, _, claimErr := dir.Claim()
			_, dialErr := dir.Dial()
			_, logErr := dir.OpenLog()
			_, pidErr := dir.Pid()
			for _, err := range []error{claimErr, dialErr, logErr, pidErr, dir.MakePrivate()} {
				assert.ErrorContains(t, err, link(dir)+" is a symbolic link")
			}
			dir.Vacate()
			pid, err := other.Pid()
			require.NoError(t, err)
			assert.Equal(t, 7, pid)
			assert.NoFileExists(t, other.Log())
		})
	}
}

func TestEntriesThatAreSymbolicLinksAreNotFollowed(t *testing.T) {
	other, _ := newDir(t)
	claim(t, other)
	dir, _ := newDir(t)
	require.NoError(t, os.MkdirAll(string(dir), 0o700))
	require.NoError(t, os.Symlink(other.Log(), dir.Log()))
	require.NoError(t, os.Symlink(other.join(socketName), dir.join(socketName)))

	_, err := dir.OpenLog()
	assert.ErrorContains(t, err, "is a symbolic link")
	assert.NoFileExists(t, other.Log())
	_, err = dir.Dial()
	assert.True(t, unixsock.IsDead(err), "%v", err)
	assert.NoError(t, dir.Displaced(claim(t, dir)))
}

func TestLogThatIsAFIFOIsRefusedWithoutWaiting(t *testing.T) {
	dir, _ := newDir(t)
	claim(t, dir)
	require.NoError(t, unix.Mkfifo(dir.Log(), 0o600))
	_, err := dir.OpenLog()
	assert.ErrorContains(t, err, dir.Log())
}

func TestClaimClosesAnOpenDirectoryAndDropsWhatWasPlanted(t *testing.T) {
	dir, _ := newDir(t)
	require.NoError(t, os.MkdirAll(string(dir), 0o700))
	target := t.TempDir()
	planted := []string{dir.Log(), dir.Locks(), dir.Crashes()}
	for _, path := range planted {
		require.NoError(t, os.Symlink(target, path))
	}
	require.NoError(t, errors.Join(os.Chmod(string(dir), 0o777), os.Chmod(dir.parent(), 0o770)))

	claim(t, dir)
	for _, path := range []string{string(dir), dir.parent()} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, os.FileMode(0o700), info.Mode().Perm(), path)
	}
	for _, path := range planted {
		_, err := os.Lstat(path)
		assert.ErrorIs(t, err, os.ErrNotExist)
	}
	assert.DirExists(t, target)
}

func TestVacateLeavesOnlyALogWithSomethingInIt(t *testing.T) {
	for logged, left := range map[string][]string{"": nil, "panic": {logName}} {
		dir, address := newDir(t)
		require.NoError(t, errors.Join(
			Announce(claim(t, dir), 7),
			os.WriteFile(dir.Log(), []byte(logged), 0o600),
			os.WriteFile(dir.Locks(), nil, 0o600),
			os.MkdirAll(filepath.Join(dir.Crashes(), "note"), 0o700),
		))
		dir.Vacate()
		entries, _ := fs.Glob(os.DirFS(string(dir)), "*")
		assert.Equal(t, left, entries)
		dirs, err := All(address)
		require.NoError(t, err)
		assert.Len(t, dirs, len(left))
	}
}

func TestHolderOfAReplacedDirectoryLeavesTheNewOneAlone(t *testing.T) {
	dir, _ := newDir(t)
	stuckLock, stuck := claim(t, dir), dir.Inode()
	replaced, err := dir.Replace(stuck)
	require.NoError(t, err)
	require.True(t, replaced)
	require.NoError(t, Announce(claim(t, dir), 7))

	_ = Announce(stuckLock, 8)
	replaced, err = dir.Replace(stuck)
	require.NoError(t, err)
	assert.False(t, replaced)
	pid, err := dir.Pid()
	require.NoError(t, err)
	assert.Equal(t, 7, pid)
}
