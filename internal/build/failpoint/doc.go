// Package failpoint lets tests stop the server, or its disk worker, at a named step.
//
// It does nothing unless built with the tag "failpoints". With the tag, the
// environment variable SANDBOX_FAILPOINTS names a directory. Each point that is
// reached appends its name to the file "trace" there. A file named after a
// point arms it, and one named POINT@ID arms it for that task only. The file's
// content chooses the action:
//
//	crash         the process kills itself with SIGKILL
//	crash-always  the same, every time
//	panic-always  the goroutine panics, every time
//	stop          the process stops itself with SIGSTOP
//
// For crash and stop, the file is removed when the point fires.
package failpoint

// Reach marks a named point that belongs to no task.
func Reach(name string) { ReachFor("", name) }

// Around runs step between the points name+".before" and name+".after".
func Around(name string, step func() error) error {
	Reach(name + ".before")
	defer Reach(name + ".after")
	return step()
}
