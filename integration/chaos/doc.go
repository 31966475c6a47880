// Package chaos runs concurrent lifecycles with known outcomes while containerd
// and the shim's server are killed at random, and checks what the clients were
// told against a model.
//
// The seed decides what each container does, and the order and pace of the kills.
// It cannot decide what the scheduler makes of them.
//
// The death of the server excuses nothing. The death of containerd excuses only
// what containerd itself loses:
//
//   - A call in flight fails, and may have taken effect. It is sent again, and may
//     then be refused, but only if its effect is there.
//   - Events that containerd has taken may never reach a subscriber. An event is
//     required if one run of containerd saw both its cause and the task's last event.
//   - A Create that containerd did not see through may leave, in the ledger, a run
//     that never started.
package chaos
