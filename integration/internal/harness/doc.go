// Package harness adds to package shimtest what our own tests, the demo and the
// benchmarks need: a record of events, a check for leaks, failpoints, disks and Docker.
//
// The caller stays outside a [Node]:
//
//   - Every pid in this package is a pid in the node, as containerd reports them.
//   - Node.Dir has the same path on both sides. Other paths in the node, and
//     mounts made there, are reached through HostPath.
//   - [Node.Command] runs a program in the node, and Do a function.
//
// Programs call [Start] and get errors. Tests call [New], whose [Fixture] fails
// the test instead, prints the logs of a failed test, and checks for leaks.
//
// The environment says where the prebuilt programs are. The defaults are where
// "make test-binaries" puts them, in the checkout around the working directory.
//
//	SANDBOX_TEST_TOOLS_DIR   containerd, ctr, containerd-shim-runc-v2, runc  (.tools/bin)
//	SANDBOX_TEST_HELPER_DIR  nodeinit, workload                              (bin/test)
//	SANDBOX_TEST_SHIM_DIR    the shim, its keeper and sandboxctl             (bin/test)
//	SANDBOX_TEST_OCI_RUNTIME a name or path that stands in for runc, such as crun
//	SANDBOX_TEST_RUNTIME     the runtime name under test (io.containerd.sandbox.v2)
//	SANDBOX_TEST_SLOWDOWN    a whole factor for the harness's and containerd's time limits (1)
package harness
