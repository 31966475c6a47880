// Package sim is a seeded simulation of package pod. It consists of tests only.
//
// One seed is one world: a keeper, the servers that come and go for it, and
// clients that take a few tasks through their lives. The pod's logic is the real
// one. The keeper, the OCI runtime, the kernel, the disk worker, containerd and
// the clock are models, and all of it runs on one thread, so a seed repeats exactly.
//
// Each world draws which kinds of fault it has, how often they strike, and after
// how many they stop. The models know what really happened to each process. All
// that a server says is checked against that as it is sent, and when the clients
// are done nothing may be left.
//
// The models leave out checkpoints, the death of a keeper, a containerd that gives
// a task up without asking, and the bytes of output. Clients use an ID again only
// when every request for its last run has been answered.
package sim
