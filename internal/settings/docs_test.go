package settings

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func manual(t *testing.T) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/settings.md")
	require.NoError(t, err)
	return string(page)
}

func TestManualExamplesLoad(t *testing.T) {
	examples := regexp.MustCompile("(?s)```toml\n(.*?)```").FindAllStringSubmatch(manual(t), -1)
	require.NotEmpty(t, examples)
	for _, example := range examples {
		got, err := Load(write(t, example[1]))
		require.NoError(t, err)
		assert.NotEqual(t, Default(), got, "the example has no effect")
	}

	path := write(t, `spool_limit = "lots"`)
	_, err := Load(path)
	require.Error(t, err)
	assert.Contains(t, manual(t), strings.Replace(err.Error(), path, DefaultPath, 1))
}

func TestManualHasEveryKeyAndItsDefault(t *testing.T) {
	page := manual(t)
	for _, k := range new(Settings).keys() {
		if !k.unlisted {
			assert.Contains(t, page, "\n| `"+k.name+"` |")
		}
	}

	var documented Settings
	for _, row := range regexp.MustCompile("(?m)^\\| `(ledger_max_\\w+|spool_\\w*limit)` \\| `(.+?)`").FindAllStringSubmatch(page, -1) {
		require.NoError(t, decode([]byte(row[1]+" = "+row[2]), documented.keys()))
	}
	forCRI := regexp.MustCompile("`(\"\\w+\")` under CRI").FindStringSubmatch(page)
	require.NotNil(t, forCRI)
	require.NoError(t, decode([]byte("limit = "+forCRI[1]), []key{{name: "limit", set: size(&documented.SmallSpoolLimit)}}))
	assert.Equal(t, Default(), documented)
}
