package bundle

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
)

// WantRecursiveReadOnly returns the indexes of the mounts that have the option ro
// where Docker or nerdctl would have given runc rro, which also covers submounts.
// Every other caller says what it means, and gets none. fromDocker tells that the
// caller is known to be dockerd, in case its files cannot be found.
func (s Spec) WantRecursiveReadOnly(id string, fromDocker bool) (indexes []int) {
	if !slices.ContainsFunc(s.Mounts, mount.isPlainReadOnly) {
		return nil
	}
	wanted := s.wantsRecursive(id, fromDocker)
	for i, m := range s.Mounts {
		if m.isPlainReadOnly() && wanted(m) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// wantsRecursive goes by the caller's record of what its user asked for. Without one, read-only wins.
func (s Spec) wantsRecursive(id string, fromDocker bool) func(mount) bool {
	none := func(mount) bool { return false }
	// A pod can have any annotations, so CRI's come first.
	if s.Annotations[criPrefix+"container-type"] != "" {
		return none
	}
	if mounts := s.nerdctlMounts(); len(mounts) > 0 {
		return mounts.wantsRecursive
	}
	if docker, ok := s.dockerConfig(id); ok {
		return docker.wantsRecursive
	}
	if fromDocker || s.Annotations["nerdctl/namespace"] != "" {
		return func(m mount) bool { return m.has("rbind") }
	}
	return none
}

func (m mount) has(option string) bool { return slices.Contains(m.Options, option) }

func (m mount) isPlainReadOnly() bool {
	return (m.has("rbind") || m.has("bind")) && m.has("ro") && !m.has("rro")
}

// MakeRecursiveReadOnly turns ro into rro in some mounts of a bundle's config.json.
// It replaces the file atomically, keeps all else that is in it, and may be repeated.
func MakeRecursiveReadOnly(bundle *os.Root, indexes []int) error {
	const name = "config.json"
	stat, err := bundle.Stat(name)
	if err != nil {
		return err
	}
	content, err := bundle.ReadFile(name)
	if err != nil {
		return err
	}
	if content, err = withRecursiveReadOnly(content, indexes); err != nil {
		return fmt.Errorf("edit %s: %w", name, err)
	}
	// The mode matters to hooks that read the file from inside a user namespace.
	temp := "." + name + "." + rand.Text()
	if err = errors.Join(bundle.WriteFile(temp, content, 0o600), bundle.Chmod(temp, stat.Mode())); err == nil {
		err = bundle.Rename(temp, name)
	}
	if err != nil {
		_ = bundle.Remove(temp)
	}
	return err
}

// withRecursiveReadOnly decodes no more than it changes, since the caller's version of the spec may be newer than ours.
func withRecursiveReadOnly(content []byte, indexes []int) ([]byte, error) {
	var spec map[string]json.RawMessage
	var mounts []map[string]json.RawMessage
	if err := errors.Join(json.Unmarshal(content, &spec), json.Unmarshal(spec["mounts"], &mounts)); err != nil {
		return nil, err
	}
	for i, fields := range mounts {
		var m mount
		if slices.Contains(indexes, i) && json.Unmarshal(fields["options"], &m.Options) == nil && m.isPlainReadOnly() {
			// With ro beside it, runc would remount, and so drop flags of the source such as nosuid.
			m.Options[slices.Index(m.Options, "ro")] = "rro"
			fields["options"], _ = json.Marshal(m.Options)
		}
	}
	spec["mounts"], _ = json.Marshal(mounts)
	return json.Marshal(spec)
}
