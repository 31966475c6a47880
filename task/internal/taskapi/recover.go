package taskapi

import (
	"fmt"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// MethodRecover is our own addition to the Task service, which containerd never
// calls. It is Create for a task that has ended already, and its reply is empty.
const MethodRecover = "Recover"

// RecoverRequest returns the request of MethodRecover, whose options are the task's stored form.
func RecoverRequest(t *state.Task) *api.CreateTaskRequest {
	return &api.CreateTaskRequest{ID: t.ID, Options: &anypb.Any{Value: state.Encode(t)}}
}

// RecoveredTask returns the task in such a request. It takes only what a recovered task may have.
func RecoveredTask(m *api.CreateTaskRequest, namespace string) (*state.Task, error) {
	sent, err := state.Decode[state.Task](m.GetOptions().GetValue())
	if err != nil {
		return nil, fmt.Errorf("%w: %w", err, errdefs.ErrInvalidArgument)
	}
	if !sent.IsRecovered() || sent.Init.Exit == nil || sent.Namespace != namespace || sent.ID != m.GetID() {
		return nil, fmt.Errorf("the request does not hold an ended run of %s/%s: %w", namespace, m.GetID(), errdefs.ErrInvalidArgument)
	}
	return sent.AsRecovered(), nil
}
