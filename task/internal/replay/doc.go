// Package replay lets a pod's work go on under the next server, without that work having to know.
//
// The server stores nothing. A keeper that connects brings the records that earlier servers
// have committed, the exits that are not settled and the requests that are not answered. A
// Session runs those requests again, and four things make each take effect only once:
//
//   - Turns. Each request and each exit is a Job, and a pod's jobs run one at a time. Whatever
//     a job has checked may have changed after it has waited. Requests that change a process
//     run in the order of their arrival, also when they are replayed.
//   - Commits. A change of state, its events and the reply are one message, which the keeper
//     applies whole.
//   - Steps. The keeper remembers each run of the runtime and each signal by request and name,
//     and gives a repeat the first result. Disk operations are safe to repeat.
//   - Blame. A job that keeps crashing the server is found, and then undone or cut down, so
//     that it cannot keep other pods from being served.
//
// The package reaches the world only through Ports, so it also runs in a simulation.
package replay
