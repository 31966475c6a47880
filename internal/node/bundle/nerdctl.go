package bundle

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"
)

// nerdctlMount is what nerdctl records of a mount that the user asked for.
type nerdctlMount struct {
	Type, Destination string
	RW                bool
}

type nerdctlMounts []nerdctlMount

// nerdctlMounts reads nerdctl's annotations, of which there is one for each mount.
// Older versions of nerdctl do not write them.
func (s Spec) nerdctlMounts() (mounts nerdctlMounts) {
	for key, value := range s.Annotations {
		var m nerdctlMount
		if strings.HasPrefix(key, "nerdctl/mounts.") && json.Unmarshal([]byte(value), &m) == nil {
			mounts = append(mounts, m)
		}
	}
	return mounts
}

// wantsRecursive reports whether the user asked for this mount to be read-only.
// nerdctl keeps no trace of bind-recursive=writable, so that cannot be honoured.
func (mounts nerdctlMounts) wantsRecursive(m mount) bool {
	return slices.ContainsFunc(mounts, func(asked nerdctlMount) bool {
		return filepath.Clean(asked.Destination) == filepath.Clean(m.Destination) && !asked.RW && asked.Type != "image"
	})
}
