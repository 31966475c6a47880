//go:build shimtest_vendor

package shimtest

// This file is never compiled. Its imports make "go mod vendor" and "go mod tidy" keep what buildHelpers needs.
import (
	_ "github.com/sandboxshim/sandboxshim/shimtest/internal/nodeinit"
	_ "github.com/sandboxshim/sandboxshim/shimtest/internal/workload"
)
