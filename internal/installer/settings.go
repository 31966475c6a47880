package installer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/sandboxshim/sandboxshim/internal/settings"
)

// settingsHeader tells the chart's settings file from the operator's.
const settingsHeader = "# From the value \"settings\" of the Helm chart, which overwrites any edits.\n"

// planSettings returns the change of the settings file, if there is one. It leaves the operator's own file alone.
func (n *node) planSettings() ([]file, error) {
	named := n.containerd.Env.Get(settings.EnvPath)
	old, err := readFile(cmp.Or(named, settings.DefaultPath))
	if err != nil {
		return nil, err
	}
	wanted := file{path: old.path}
	// A file that the variable names must exist.
	if n.Settings != "" || named != "" {
		wanted.content, wanted.mode = strings.TrimSpace(settingsHeader+n.Settings)+"\n", 0o644
	}
	ours := strings.Contains(old.content, strings.TrimSpace(settingsHeader))
	switch {
	case old == wanted || !ours && n.Settings == "":
		return nil, nil
	case !ours && (old.content != "" || old.link != "" || named == os.DevNull):
		return nil, fmt.Errorf("the node has settings of its own in %s: move them into the chart's values, and delete the file", old.path)
	}
	return []file{wanted}, nil
}

// changeSettings has doctor try the new file first, since new pods would get it at once.
func (n *node) changeSettings(ctx context.Context, config configChange) (undo []file, _ error) {
	change := n.newSettings
	if len(change) == 0 {
		return nil, nil
	}
	trial, err := os.CreateTemp("", "settings-*.toml")
	if err != nil {
		return nil, err
	}
	defer os.Remove(trial.Name())
	_, err = trial.WriteString(change[0].content)
	if err := errors.Join(err, trial.Close()); err != nil {
		return nil, err
	}
	if err := n.doctorBefore(ctx, config, "--settings", trial.Name()); err != nil {
		return nil, fmt.Errorf("the settings are refused, and the node keeps its old ones: %w", err)
	}
	return apply(change)
}

// ownOCIRuntime returns the binary_name that the settings have or are about to get. doctor reports a faulty file.
func (n *node) ownOCIRuntime() string {
	loaded, _ := settings.Load(n.containerd.Env.Get(settings.EnvPath))
	if len(n.newSettings) > 0 {
		loaded, _ = settings.Parse([]byte(n.newSettings[0].content))
	}
	return loaded.Runtime.BinaryName
}
