package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
)

// nameLabel holds the name that nerdctl gave a container.
const nameLabel = "nerdctl/name"

// abbreviates reports whether prefix may stand for a container. Only IDs that a
// tool made up can be shortened: "job-1" must not come to mean "job-10".
func abbreviates(prefix, id, name string) bool {
	generated := name != "" || (len(id) == 64 && strings.Trim(id, "0123456789abcdef") == "")
	return generated && prefix != "" && strings.HasPrefix(id, prefix)
}

// minGuessedPrefix is the shortest prefix that counts in a namespace which nobody has named.
// A name such as "db" would otherwise stand for some pod's container once its own is gone.
const minGuessedPrefix = 6

// A lookup is one try at a reference: as an ID or a name in a namespace, and perhaps as a prefix.
type lookup struct {
	namespace string
	asPrefix  bool
}

// lookups returns the tries in their order. An ID or a name in any of the namespaces comes before a prefix.
func lookups(namespaces []string, reference string) []lookup {
	var whole, prefixes []lookup
	for i, namespace := range namespaces {
		whole = append(whole, lookup{namespace, false})
		if i == 0 || len(reference) >= minGuessedPrefix {
			prefixes = append(prefixes, lookup{namespace, true})
		}
	}
	return append(whole, prefixes...)
}

// onlyID returns the one ID in a list that is not empty and may repeat it.
func onlyID(reference string, ids []string) (string, error) {
	slices.Sort(ids)
	ids = slices.Compact(ids)
	if len(ids) > 1 {
		return "", fmt.Errorf("%q is ambiguous: it matches %d containers, such as %s and %s", reference, len(ids), ids[0], ids[1])
	}
	return ids[0], nil
}

// findRuns returns the query for what a reference is in the ledger, and its latest runs: an ID, or else a name, or else an ID's prefix.
func findRuns(dir ledgerfile.Dir, in lookup, reference string) (ledgerscan.Query, []*ledgerfile.Record, error) {
	all := ledgerscan.Query{Namespace: in.namespace, StartFailures: true}
	byID, byName, byPrefix := all, all, all
	byID.ID, byName.Name, byPrefix.IDPrefix = reference, reference, reference
	for _, query := range []ledgerscan.Query{byID, byName} {
		if runs, err := latestRuns(dir, query); err != nil || len(runs) > 0 {
			return query, runs, err
		}
	}
	if !in.asPrefix {
		return all, nil, nil
	}
	runs, err := latestRuns(dir, byPrefix)
	var ids []string
	if runs = slices.DeleteFunc(runs, func(r *ledgerfile.Record) bool { return !abbreviates(reference, r.ID, r.Name) }); len(runs) == 0 {
		return all, nil, err
	}
	for _, r := range runs {
		ids = append(ids, r.ID)
	}
	byID.ID, err = onlyID(reference, ids)
	return byID, runs, err
}

// latestRuns returns each ID's last run and perhaps earlier ones, in order of creation.
// Those whose records cannot be read come last, with nothing but their ID.
func latestRuns(dir ledgerfile.Dir, query ledgerscan.Query) ([]*ledgerfile.Record, error) {
	query.Latest = true
	var unreadable []*ledgerfile.Record
	reader, err := ledgerscan.New(dir, query, func(k ledgerfile.Key, _ string, _ error) {
		unreadable = append(unreadable, &ledgerfile.Record{ID: k.ID})
	})
	if err != nil {
		return nil, err
	}
	runs, err := reader.All(ledgerscan.Filter{})
	return append(runs, unreadable...), err
}
