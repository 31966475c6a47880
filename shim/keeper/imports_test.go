package keeper

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Every package that the keeper links costs each pod the memory of its init.
func TestKeeperLinksLittle(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "-f", "{{.ImportPath}} {{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", ".").Output()
	require.NoError(t, err)
	require.Contains(t, string(out), "golang.org/x/sys/unix")
	for line := range strings.Lines(string(out)) {
		pkg, module, _ := strings.Cut(strings.TrimSpace(line), " ")
		assert.Contains(t, []string{"", "golang.org/x/sys"}, module, pkg)
		assert.NotContains(t, []string{"net", "encoding/json", "os/exec"}, pkg)
	}
}
