package harness

import (
	"errors"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Ledger queries the node's ledger, as a program in the node would see it.
func (n *Node) Ledger(query ledger.Query) (listing ledger.Listing, err error) {
	err = n.Do(func() error {
		l, err := ledger.OpenRoot(n.Root())
		if err == nil {
			listing, err = l.List(query)
		}
		return err
	})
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
