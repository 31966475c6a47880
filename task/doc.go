// Package task is containerd's Task service, for the pods of every keeper.
//
// It is crash-only. Its state lives in the keepers, as records that it commits,
// and starting is recovering: a keeper that connects brings the records, the
// exits that are not settled and the calls that are not answered, and the calls
// run again.
//
// Invariants:
//
//   - A change of state, its events, the replies that the keeper may give by
//     itself and the answer to the call are one commit. A call therefore takes
//     effect once, however often it is run.
//   - Before a call does anything outside, it commits that it has begun; or else
//     the keeper remembers the step by the call's ID; or else the step can be
//     repeated without harm.
//   - Calls that change a process take turns. Reads wait for no other call.
//   - An exit is in the ledger before it is committed, unless the disk fails or
//     stalls, and is never changed afterwards.
//   - A pod's mutex guards its tasks. It is never held while waiting for a
//     keeper, a runtime or a disk.
//
// The package exists for the shim's own binary.
package task
