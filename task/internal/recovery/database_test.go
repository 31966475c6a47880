package recovery

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
)

func TestDamagedDatabaseIsNamed(t *testing.T) {
	root := t.TempDir()
	path := filepath.Join(root, database)
	require.NoError(t, os.Mkdir(filepath.Dir(path), 0o700))
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true})
	require.NoError(t, err)
	require.NoError(t, db.Close())
	_, err = readContainers(root)
	require.NoError(t, err, "containerd has yet to fill it")

	db, err = bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true})
	require.NoError(t, err)
	require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
		_, err := tx.CreateBucket([]byte("v1"))
		return err
	}))
	require.NoError(t, db.Close())
	_, err = readContainers(root)
	require.NoError(t, err)

	// The first two pages only say where the others are.
	head, whole := int64(2*os.Getpagesize()), int64(64*os.Getpagesize())
	require.NoError(t, os.Truncate(path, head))
	_, err = readContainers(root)
	assert.ErrorContains(t, err, path+" is damaged", "cut short")

	require.NoError(t, os.Truncate(path, whole))
	_, err = readContainers(root)
	assert.ErrorContains(t, err, path+" is damaged", "zeroed")

	require.NoError(t, os.Truncate(path, 0))
	containers, err := readContainers(root)
	require.NoError(t, err, "containerd takes an empty file for a new database")
	assert.Empty(t, containers)
}
