package settings

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// A key is one setting, bound to the field that it fills.
type key struct {
	name string
	set  setter
	// unlisted keys are understood, but not offered in messages.
	unlisted bool
}

// keys are those of the settings file.
func (s *Settings) keys() []key {
	return append(s.Runtime.keys(), s.nodeKeys()...)
}

func (s *Settings) nodeKeys() []key {
	return []key{
		{name: "ledger_dir", set: absolutePath(&s.LedgerDir)},
		{name: "ledger_max_age", set: duration(&s.LedgerMaxAge)},
		{name: "ledger_max_runs", set: count(&s.LedgerMaxRuns)},
		{name: "ledger_wait", set: func(value any) error {
			if duration(&s.LedgerWait)(value) != nil || s.LedgerWait > timeouts.DiskStall {
				return want(`a positive duration of at most `+timeouts.DiskStall.String()+`, such as "20ms"`, value)
			}
			return nil
		}},
		{name: "spool_limit", set: func(value any) error {
			err := size(&s.SpoolLimit)(value)
			s.SmallSpoolLimit = s.SpoolLimit
			return err
		}},
		{name: "spool_total_limit", set: size(&s.SpoolTotalLimit)},
		{name: "spool_min_free", set: size(&s.SpoolMinFree)},
	}
}

func (r *Runtime) keys() []key {
	return []key{
		{name: "binary_name", set: text(&r.BinaryName)},
		{name: "root", set: absolutePath(&r.Root)},
		{name: "systemd_cgroup", set: optionalBoolean(&r.SystemdCgroup)},
		{name: "no_pivot_root", set: boolean(&r.NoPivotRoot)},
		{name: "no_new_keyring", set: boolean(&r.NoNewKeyring)},
		{name: "shim_cgroup", set: text(&r.ShimCgroup)},
		{name: "io_uid", set: ownerID(&r.IoUID)},
		{name: "io_gid", set: ownerID(&r.IoGID)},
		{name: "criu_image_path", set: absolutePath(&r.CriuImagePath)},
		{name: "criu_work_path", set: absolutePath(&r.CriuWorkPath)},
		// `containerd config default` prints these among runc's options, and
		// people copy that table.
		{name: "criu_path", set: onlyUnset("the OCI runtime finds criu on its PATH"), unlisted: true},
		{name: "task_api_address", set: onlyUnset("containerd chooses it"), unlisted: true},
		{name: "task_api_version", set: onlyUnset("containerd chooses it"), unlisted: true},
	}
}

// optionKeys are those of a task's TOML options.
func (r *Runtime) optionKeys() []key {
	keys := append(r.keys(),
		// CRI reads these from its options table, then sends the whole table.
		key{name: "type_url", set: text(new(string)), unlisted: true},
		key{name: "config_path", set: onlyUnset("only containerd's options table can name a file, as ConfigPath"), unlisted: true},
	)
	for _, k := range new(Settings).nodeKeys() {
		keys = append(keys, key{name: k.name, unlisted: true, set: func(any) error {
			return errors.New("holds for the whole node, so it belongs in the settings file")
		}})
	}
	return keys
}

// decode applies a TOML document to keys, and reports every fault in it.
func decode(data []byte, keys []key) error {
	document, err := parse(data)
	if err != nil {
		return err
	}
	var (
		faults    []string
		unknown   bool
		spellings = map[int]string{}
	)
	for _, written := range slices.Sorted(maps.Keys(document)) {
		i := slices.IndexFunc(keys, func(k key) bool { return fold(k.name) == fold(written) })
		if i < 0 {
			fault := fmt.Sprintf("unknown key %q", written)
			if _, ok := document[written].(map[string]any); ok {
				fault += ": keys stand at the top level, not in a table"
			}
			faults, unknown = append(faults, fault), true
			continue
		}
		if other, ok := spellings[i]; ok {
			faults = append(faults, fmt.Sprintf("keys %q and %q are the same setting", other, written))
			continue
		}
		spellings[i] = written
		if err := keys[i].set(document[written]); err != nil {
			faults = append(faults, fmt.Sprintf("key %q: %v", written, err))
		}
	}
	if unknown {
		faults = append(faults, "the keys are "+list(keys))
	}
	if len(faults) > 0 {
		// One line, since it travels through containerd's errors and logs.
		return errors.New(strings.Join(faults, "; "))
	}
	return nil
}

func parse(data []byte) (map[string]any, error) {
	if bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff")) {
		return nil, errors.New("the text is UTF-16: save it as UTF-8")
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	var document map[string]any
	err := toml.Unmarshal(data, &document)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		// The parser does not name the key, but its line does.
		row, _ := syntax.Position()
		if lines := bytes.Split(data, []byte("\n")); row >= 1 && row <= len(lines) {
			return nil, fmt.Errorf("line %d, %.80q: %w", row, bytes.TrimSpace(lines[row-1]), err)
		}
	}
	return document, err
}

// fold makes SystemdCgroup, systemd_cgroup and SYSTEMD_CGROUP equal.
func fold(name string) string {
	return strings.ToLower(strings.ReplaceAll(name, "_", ""))
}

func list(keys []key) string {
	var names []string
	for _, k := range keys {
		if !k.unlisted {
			names = append(names, k.name)
		}
	}
	return strings.Join(names, ", ")
}
