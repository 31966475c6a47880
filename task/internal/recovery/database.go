package recovery

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"go.etcd.io/bbolt"

	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

// database is where containerd keeps its containers. Its package core/metadata documents the layout.
const database = "io.containerd.metadata.v1.bolt/meta.db"

// ErrContainerdRuns reports a containerd that has the root, even if it does not listen yet, or listens elsewhere.
var ErrContainerdRuns = errors.New("containerd is running")

// keepContainerdOut takes the lock for which a starting containerd waits before it loads any task.
func keepContainerdOut(root string) (admit func(), _ error) {
	db, err := os.Open(filepath.Join(root, database))
	if err != nil {
		return nil, err
	}
	if err := filelock.TryLock(db, filelock.Shared); err != nil {
		if _ = db.Close(); errors.Is(err, filelock.ErrLocked) {
			return nil, ErrContainerdRuns
		}
		return nil, err
	}
	return func() {
		filelock.Unlock(db) // A process that is stuck in a write never closes its files.
		_ = db.Close()
	}, nil
}

// A container is one that containerd has.
type container struct {
	containerName
	// createdAt tells it from others that have had its ID.
	createdAt time.Time
}

func readContainers(root string) (all []container, err error) {
	path := filepath.Join(root, database)
	if info, err := os.Stat(path); err == nil && info.Size() == 0 {
		return nil, nil // containerd takes it for a new one.
	}
	// bbolt panics at a damaged page, and faults at one that is past the file's end.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			all, err = nil, fmt.Errorf("containerd's database %s is damaged: %v", path, cause)
		}
	}()
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true})
	if err != nil {
		return nil, &fs.PathError{Op: "read", Path: path, Err: err}
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		namespaces := tx.Bucket([]byte("v1"))
		if first, _ := tx.Cursor().First(); first == nil {
			return nil // containerd was stopped in its first start.
		} else if namespaces == nil {
			return fmt.Errorf("%s has a layout that this version does not know", path)
		}
		return namespaces.ForEachBucket(func(namespace []byte) error {
			containers := namespaces.Bucket(namespace).Bucket([]byte("containers"))
			if containers == nil {
				return nil
			}
			return containers.ForEachBucket(func(id []byte) error {
				c := container{containerName: containerName{string(namespace), string(id)}}
				_ = c.createdAt.UnmarshalBinary(containers.Bucket(id).Get([]byte("createdat"))) // No record has the zero time.
				all = append(all, c)
				return nil
			})
		})
	})
	return all, err
}
