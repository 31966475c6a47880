package wire

// The files in Stdio.SpoolDir that have all the unread output of an init that has exited, and nothing else.
// Keepers from version 5 on leave them for a later boot.
const (
	UnreadStdout = "unread-stdout"
	UnreadStderr = "unread-stderr"
)
