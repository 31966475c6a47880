package harness

import (
	"errors"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Ledger queries the node's ledger, as a program in the node would see it.
func (n *Node) Ledger(query ledger.Query) (listing ledger.Listing, err error) {
	list := func(root string) error {
		l, err := ledger.OpenRoot(root)
		if err == nil {
			listing, err = l.List(query)
		}
		return err
	}
	// Only Do shows the node's own boot ID, but only HostPath shows its mounts to the reader's goroutines.
	if n.rebooted {
		err = n.Do(func() error { return list(n.Root()) })
	} else {
		err = list(n.HostPath(n.Root()))
	}
	return listing, err
}

// Records returns the runs of an ID in the default namespace, oldest first. A damaged record is an error.
func (n *Node) Records(id string) ([]ledger.Record, error) {
	listing, err := n.Ledger(ledger.Query{Namespace: n.Namespace, ID: id})
	for _, problem := range listing.Problems {
		err = errors.Join(err, problem)
	}
	return listing.Records, err
}

// Record returns the only run of an ID.
func (f *Fixture) Record(id string) ledger.Record {
	f.T.Helper()
	records, err := f.Records(id)
	f.Must(err)
	require.Len(f.T, records, 1, "runs of %s in the ledger", id)
	return records[0]
}
