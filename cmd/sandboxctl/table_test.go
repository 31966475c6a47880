package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTableKeepsItsColumnsUntilAnEmptyRow(t *testing.T) {
	var out strings.Builder
	table := newTable(&out)
	table.row("a long title", 1)
	require.NoError(t, table.flush())
	table.row("short", 2)
	table.row()
	table.row("é", "B")
	table.row("cc", "d", "(a note)")
	require.NoError(t, table.flush())
	require.Equal(t, `a long title  1
short         2

é   B
cc  d  (a note)
`, out.String())
}
