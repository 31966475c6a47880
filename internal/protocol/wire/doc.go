// Package wire is the protocol between a keeper and the server. It imports only
// the standard library and golang.org/x/sys, because the keeper links it.
//
// # Frames
//
// A frame is a header of nine bytes and a body:
//
//	length    uint32, big-endian: the size of the body
//	sequence  uint32, big-endian: if not zero, the sender awaits a Result with this number
//	kind      uint8: the type of the message
//
// The body is in the protocol buffers wire format. The file wire.proto has the
// number of every kind and field. No code is generated from it: a test holds it
// to the types of this package, whose comments say what each message means.
//
// # Conversation
//
// The keeper connects and sends Hello, every Record that it stores, every
// Exited that is not settled, every Call that is not answered, and Synced. The
// server restores the pod from these and sends Welcome. From then on the keeper
// reports calls and exits, and the server sends orders.
//
// # Compatibility
//
// A keeper lives as long as its pod, so any two versions must work together.
// Kinds and fields are only ever appended. Unknown fields are skipped. An unknown
// kind is ignored, or answered with FaultUnsupported if it awaits a Result.
// Hello carries the keeper's protocol version, so that a server can tell what a
// keeper would skip.
package wire
