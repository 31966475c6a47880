// Package task is containerd's Task service, for the pods of every keeper. It
// exists for the shim's own binary.
//
// This package connects keepers to pods. The work is done below it, where each
// package imports only those further down:
//
//	internal/pod      one keeper's tasks: requests, exits, commits and replay
//	internal/salvage  a task that has lost its keeper
//	internal/disk     mounts, files and the ledger, in a worker process
//	internal/host     /proc and cgroups
//	internal/outbox   events on their way to containerd
//	internal/taskapi  the Task API's messages and error codes
//	internal/loop     jobs that take turns
//	internal/state    the stored form of a task, and its state machine
package task
