// Package differential runs generated sequences of Task API calls under this shim
// and under containerd's runc shim, and fails on any difference that
// docs/differences.md does not list.
//
// A seed chooses a kind of container, and then one step at a time. Each step is
// made under both shims, through one real containerd. A small model learns from
// the runc shim's reply what must follow, such as an exit. The test waits for that
// on both sides, and compares them before it takes the next step. So the runc shim
// says what is right, and the model only says what to wait for.
//
// The model has no say where the runc shim races with itself or crashes. The
// generator leaves those steps out: see model.allows.
package differential
