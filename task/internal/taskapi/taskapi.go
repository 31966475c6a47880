// Package taskapi translates between containerd's Task API and package state:
// requests in, and replies, events and error codes out. It holds no state.
package taskapi

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

const (
	// maxResponse is the largest message that ttrpc takes.
	maxResponse = 4 << 20
	// maxErrorText keeps an error far below that.
	maxErrorText = 64 << 10
)

// ErrFinished has the text that callers of Kill look for.
var ErrFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

// Address names a process as a request does. ExecID is empty for a task's init.
type Address struct{ ID, ExecID string }

// Request is any request of the Task API.
type Request interface {
	proto.Message
	GetID() string
}

// Serves reports whether a call is for the Task service, whose versions 2 and 3 are alike on the wire.
func Serves(call *wire.Call) bool {
	return call.Service == "containerd.task.v2.Task" || call.Service == "containerd.task.v3.Task"
}

// Decode fills in a request from a call, and returns the process that it names.
func Decode(call *wire.Call, request Request) (Address, error) {
	if err := proto.Unmarshal(call.Payload, request); err != nil {
		return Address{}, fmt.Errorf("%s request: %w: %w", call.Method, err, errdefs.ErrInvalidArgument)
	}
	address := Address{ID: request.GetID()}
	if exec, ok := request.(interface{ GetExecID() string }); ok {
		address.ExecID = exec.GetExecID()
	}
	return address, nil
}

// Encode returns the ttrpc response that carries a reply, or else err.
func Encode(reply proto.Message, err error) []byte {
	if err == nil {
		response := Marshal(&ttrpc.Response{Status: status.New(codes.OK, "").Proto(), Payload: Marshal(reply)})
		if len(response) <= maxResponse {
			return response
		}
		err = fmt.Errorf("the reply has %d bytes, and ttrpc takes %d: %w", len(response), maxResponse, errdefs.ErrResourceExhausted)
	}
	failure := Failure(err)
	return Marshal(&ttrpc.Response{Status: status.New(codes.Code(failure.Code), failure.Message).Proto()})
}

// Failure is the one place where an error gets its code. It returns nil for nil.
func Failure(err error) *state.Failure {
	if err == nil {
		return nil
	}
	code := status.Code(errgrpc.ToGRPC(err))
	if earlier, ok := errors.AsType[*state.Failure](err); ok {
		code = codes.Code(earlier.Code)
	} else if errors.Is(err, context.DeadlineExceeded) {
		code = codes.DeadlineExceeded
	}
	text := err.Error()
	text = strings.ToValidUTF8(text[:min(len(text), maxErrorText)], "\uFFFD")
	return &state.Failure{Code: uint32(code), Message: text, Refusal: refusal.CauseOf(err)}
}

// Marshal encodes a message. That fails only for a string that is not UTF-8, and
// ours come from requests, which were checked, or have been cleaned.
func Marshal(m proto.Message) []byte {
	b, _ := proto.Marshal(m)
	return b
}

// Any wraps a message with its type, as containerd's clients expect.
func Any(m proto.Message) *anypb.Any {
	a, _ := typeurl.MarshalAnyToProto(m)
	return a
}
