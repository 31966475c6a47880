// Package sim is a seeded simulation of the packages pod and outbox. It consists of tests only.
//
// One seed is one world: a keeper, the servers that come and go for it, and
// clients that take a few tasks through their lives. The pod and the outbox are the
// real ones. The keeper, the OCI runtime, the kernel, the disk worker, containerd and
// the clock are models, and all of it runs on one thread, so a seed repeats exactly.
//
// Each world draws which kinds of fault it has, how often they strike, and after
// how many they stop. The models know what really happened to each process. All
// that a server says is checked against that as it is sent, and when the clients
// are done nothing may be left.
//
// Scenarios use the same models and checks with a scripted client. Most are played
// once for each step of the server, with a crash at that step.
//
// Only scenarios have checkpoints. The models leave out the death of a keeper, a
// containerd that gives up a running task without asking, and the bytes of output.
// Clients use an ID again only when every request for its last run has been answered.
package sim
