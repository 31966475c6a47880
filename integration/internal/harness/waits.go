package harness

import "strings"

// debugSocket is on the node's own /run, under a name that Leaks knows as containerd's.
const debugSocket = StateDir + "/containerd.sock.debug"

// DebugConfig is what AwaitOnlyWaits needs in Options.Config.
const DebugConfig = "[debug]\naddress = '" + debugSocket + "'\n"

// AwaitOnlyWaits waits until containerd is serving at least that many Wait calls,
// and no other call but streams. It reads containerd's goroutines twice, since a
// client may be between two calls.
func (f *Fixture) AwaitOnlyWaits(count int) {
	f.T.Helper()
	f.Eventually("containerd serves nothing but Wait", func() bool {
		for range 2 {
			stacks := f.Output("ctr", "--address", f.Address(), "pprof", "--debug-socket", debugSocket, "goroutines")
			waits := strings.Count(stacks, "/services/tasks.(*local).Wait(")
			if waits < count || strings.Count(stacks, "grpc.(*Server).processUnaryRPC(") != waits {
				return false
			}
		}
		return true
	})
}
