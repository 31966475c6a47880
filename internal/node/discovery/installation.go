package discovery

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// An Installation says how the installer has set a containerd up. Other tools rewrite
// the configuration, so only this tells afterwards that the handler belongs in it.
// It is stored as JSON. Later versions may add fields, but must keep these.
type Installation struct {
	// Shim is the handler's runtime_path.
	Shim string `json:"shim"`
	// Default says that the handler is CRI's default.
	Default bool `json:"default"`
	// Containerd is the daemon's executable, and Config is its main file.
	Containerd string `json:"containerd"`
	Config     string `json:"config"`
	// DropIn is the installer's own file among the imports, if it has one.
	DropIn string `json:"drop_in,omitempty"`
	// Generated says that the main file is written from a template at each start.
	Generated bool `json:"generated"`
}

// InstallationPath is in containerd's root, which outlasts a boot even where /etc does not.
func InstallationPath(root string) string {
	return filepath.Join(root, version.RuntimeName+".handler.json")
}

// ReadInstallation returns nil if the installer has not set up the containerd with this root.
func ReadInstallation(root string) (*Installation, error) {
	if root == "" {
		return nil, nil
	}
	content, err := os.ReadFile(InstallationPath(root))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	installed := new(Installation)
	if err := json.Unmarshal(content, installed); err != nil {
		return nil, fmt.Errorf("%s: %w", InstallationPath(root), err)
	}
	return installed, nil
}

// LostHandler says how CRI falls short of the installation, which may be nil, or of what its pods need. If it does not, it returns "".
func (c Containerd) LostHandler(ctx context.Context, installed *Installation) (string, error) {
	served, err := c.Handlers(ctx)
	if err != nil {
		return "", err
	}
	handler, exists := served.Runtimes[HandlerName]
	switch {
	case installed != nil && !handler.IsOurs():
		return fmt.Sprintf("containerd runs without the handler %q that the installer added", HandlerName), nil
	case installed != nil && installed.Default && !served.DefaultIsOurs():
		return fmt.Sprintf("containerd runs with the default handler %q, not the %q that the installer set", served.Default, HandlerName), nil
	case exists:
		return "", nil
	}
	pods, err := c.PodsThatNeed(ctx, HandlerName)
	if len(pods) == 0 {
		return "", err
	}
	return fmt.Sprintf("containerd runs without the handler %q, which pod %s needs for its probes, execs and restarts", HandlerName, pods[0]), nil
}
