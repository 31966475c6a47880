//go:build !failpoints

package failpoint

// Reach marks a named point.
func Reach(string) {}
