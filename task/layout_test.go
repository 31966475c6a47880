package task

import (
	"go/build"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestImportsRunDownTheListInThePackageComment(t *testing.T) {
	doc, err := os.ReadFile("doc.go")
	require.NoError(t, err)
	layers := regexp.MustCompile(`internal/\w+`).FindAllString(string(doc), -1)
	require.NotEmpty(t, layers)
	for i, layer := range layers {
		pkg, err := build.ImportDir(layer, 0)
		require.NoError(t, err)
		for _, path := range pkg.Imports {
			if _, imported, ok := strings.Cut(path, "sandboxshim/task/"); ok {
				assert.Greater(t, slices.Index(layers, imported), i, "%s imports %s", layer, imported)
			}
		}
	}
}
