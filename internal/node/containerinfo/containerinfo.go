// Package containerinfo asks containerd which container a task belongs to, and labels one whose run has no record.
//
// containerd tells a shim only the ID, which many containers may have in turn. What
// tells them apart is the time of creation in its metadata, taken as a mere token.
package containerinfo

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"time"

	"github.com/containerd/containerd/api/services/containers/v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// UnrecordedLabel is on a container that has had a run which the ledger could not take in time. Its value is
// the CreatedAt of that run's record, in RFC 3339. Without it, the container might seem never to have had the run.
const UnrecordedLabel = version.RuntimeName + "/unrecorded-run"

// Where containerd's client and its CRI plugin keep a container's stop signal. The shim can link neither.
const (
	stopSignalLabel = "io.containerd.image.config.stop-signal"
	criMetadata     = "io.cri-containerd.container.metadata"
)

// A Container is the little that the shim needs of containerd's metadata.
type Container struct {
	CreatedAt time.Time
	Labels    map[string]string
	// StopSignal is a name or a number. It is empty if the container has none of its own.
	StopSignal string
}

// Get returns a container of the containerd that has this gRPC socket.
func Get(socket, namespace, id string, timeout time.Duration) (Container, error) {
	var response containers.GetContainerResponse
	err := ask(socket, namespace, "Get", timeout, &containers.GetContainerRequest{ID: id}, &response)
	createdAt := response.GetContainer().GetCreatedAt()
	if err == nil {
		err = createdAt.CheckValid()
	}
	if err != nil {
		return Container{}, fmt.Errorf("ask containerd for container %s: %w", id, err)
	}
	var cri struct{ Metadata struct{ StopSignal string } }
	_ = json.Unmarshal(response.GetContainer().GetExtensions()[criMetadata].GetValue(), &cri) // Only CRI's containers have it.
	labels := response.GetContainer().GetLabels()
	return Container{createdAt.AsTime(), labels, cmp.Or(cri.Metadata.StopSignal, labels[stopSignalLabel])}, nil
}

// LabelUnrecorded sets a container's UnrecordedLabel, and changes nothing else of it.
func LabelUnrecorded(socket, namespace, id string, runCreatedAt time.Time, timeout time.Duration) error {
	return ask(socket, namespace, "Update", timeout, &containers.UpdateContainerRequest{
		Container:  &containers.Container{ID: id, Labels: map[string]string{UnrecordedLabel: runCreatedAt.Format(time.RFC3339Nano)}},
		UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"labels." + UnrecordedLabel}},
	}, new(containers.UpdateContainerResponse))
}

func ask(socket, namespace, method string, timeout time.Duration, request, response proto.Message) error {
	deadline := time.Now().Add(timeout)
	conn, err := net.DialTimeout("unix", socket, timeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(deadline) // It fails only for a closed connection.

	encoded, err := proto.Marshal(request)
	if err != nil {
		return err
	}
	reply, err := call(conn, "/containerd.services.containers.v1.Containers/"+method, namespace, encoded)
	if err != nil {
		return err
	}
	return proto.Unmarshal(reply, response)
}
