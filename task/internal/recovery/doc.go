// Package recovery looks after a task that is without its keeper.
//
// To salvage a task is to find its exit and to clean it up. The server and containerd's call of the
// shim's delete command may both try. Each records the exit before it cleans up, and reports the
// one that the ledger took first.
//
// To recover a task is to put it back, stopped, for a containerd that is about to start after a
// reboot, the loss of the keeper, or a stop that came before CRI had saved the exit. The server then
// removes its container, so that no exit waits for a runtime.
//
// The package reads bundles, the ledger and containerd's files itself, and leaves cleaning up to a disk worker.
package recovery
