package harness

import (
	"cmp"
	"fmt"
	"path/filepath"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// Handler returns the keys of a CRI handler for the runtime under test, as the manual gives them.
// The path of a private shim is not known before its node boots, so that one is named by its type.
func (o Options) Handler() string {
	if Runtime() != version.RuntimeName || o.PrivateShim {
		return fmt.Sprintf("runtime_type = %q", Runtime())
	}
	return fmt.Sprintf("runtime_type = %q\nruntime_path = %q", StockRuntime, filepath.Join(cmp.Or(o.ShimDir, ShimDir()), version.ShimBinary))
}
