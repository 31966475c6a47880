package main

import (
	"fmt"
	"slices"
	"strings"
)

// nameLabel holds the name that nerdctl gave a container.
const nameLabel = "nerdctl/name"

// abbreviates reports whether prefix may stand for a container. Only IDs that a
// tool made up can be shortened: "job-1" must not come to mean "job-10".
func abbreviates(prefix, id, name string) bool {
	generated := name != "" || (len(id) == 64 && strings.Trim(id, "0123456789abcdef") == "")
	return generated && prefix != "" && strings.HasPrefix(id, prefix)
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
