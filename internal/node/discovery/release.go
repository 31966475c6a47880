package discovery

import (
	"fmt"
	"slices"
	"strings"
)

// OlderThan compares the start of a version such as v2.4.2 or 5.10.0-8 with up to
// three numbers. One that it cannot read is not older.
func OlderThan(release string, numbers ...int) bool {
	var have [3]int
	if read, _ := fmt.Sscanf(strings.TrimPrefix(release, "v"), "%d.%d.%d", &have[0], &have[1], &have[2]); read < 2 {
		return false
	}
	return slices.Compare(have[:len(numbers)], numbers) < 0
}
