package ledger_test

import (
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Neither go doc nor apidiff looks behind an alias. So Record's comment is what
// users are promised, and it must list exactly the fields and methods that there are.
func TestRecordIsAsDocumented(t *testing.T) {
	source, err := os.ReadFile("record.go")
	require.NoError(t, err)
	var documented, actual []string
	for _, row := range regexp.MustCompile(`(?m)^//\t(\w+) +(\S+)|Its method (\w+)`).FindAllStringSubmatch(string(source), -1) {
		documented = append(documented, strings.TrimSpace(strings.Join(row[1:], " ")))
	}
	for field := range reflect.TypeFor[ledger.Record]().Fields() {
		kind := strings.TrimPrefix(field.Type.String(), "ledgerfile.")
		if field.Anonymous {
			kind = "embedded"
		}
		actual = append(actual, field.Name+" "+kind)
	}
	for method := range reflect.TypeFor[*ledger.Record]().Methods() {
		if _, promoted := reflect.TypeFor[ledger.Identity]().MethodByName(method.Name); !promoted {
			actual = append(actual, method.Name)
		}
	}
	assert.ElementsMatch(t, documented, actual)
}

// apidiff does not compare the values of an alias's constants either, and they are on disk.
func TestSourcesAndStopsKeepTheirValues(t *testing.T) {
	assert.Equal(t, []ledger.Source{"wait", "shim-lost", "reboot", "start-failed"},
		[]ledger.Source{ledger.SourceWait, ledger.SourceShimLost, ledger.SourceReboot, ledger.SourceStartFailed})
	assert.Equal(t, []ledger.Stop{"none", "requested", "killed", "escalated"},
		[]ledger.Stop{ledger.StopNone, ledger.StopRequested, ledger.StopKilled, ledger.StopEscalated})
}
