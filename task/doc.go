// Package task is containerd's Task service, for the pods of every keeper. It
// exists for the shim's own binary.
//
// This package connects keepers to pods. The work is done below it, where each
// package imports only those further down:
//
//	internal/pod       the handlers of the Task API, for one keeper's tasks
//	internal/replay    turns, commits, steps that happen once, and blame for crashes
//	internal/recovery  a task without its keeper: a lost keeper, a restart, a reboot
//	internal/outbox    events on their way to containerd
//	internal/disk      mounts, files and the ledger, in a worker process
//	internal/host      /proc and cgroups
//	internal/callers   what CRI and Docker need beyond the Task API
//	internal/taskapi   the Task API's messages and error codes
//	internal/loop      coroutines under a clock that can be simulated
//	internal/state     a task's state machine, and its stored form
package task
