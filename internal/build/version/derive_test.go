package version

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestDerive(t *testing.T) {
	for module, want := range map[string]string{
		"":                                   "0.3.0-dev",
		"(devel)":                            "0.3.0-dev",
		"v0.3.0":                             "0.3.0",
		"v0.3.0+dirty":                       "0.3.0+dirty",
		"v0.0.0-20260102030405-0123456789ab": "0.3.0-dev.20260102030405.0.g0123456789ab",
		"v0.0.0-20260102030405-0123456789ab+dirty": "0.3.0-dev.20260102030405.0.g0123456789ab.dirty",
		"v0.2.1-0.20260102030405-0123456789ab":     "0.3.0-dev.20260102030405.0.g0123456789ab",
		"v0.10.1-0.20260102030405-0123456789ab":    "0.10.1-dev.20260102030405.0.g0123456789ab",
	} {
		assert.Equal(t, want, derive("0.3.0", module), module)
	}
}
