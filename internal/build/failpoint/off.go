//go:build !failpoints

package failpoint

// ReachFor marks a named point in the work for a task.
func ReachFor(_, _ string) {}
