package shim

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/defaults"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

const (
	// maxInput bounds what is read from stdin.
	maxInput        = 16 << 20
	ttrpcAddressEnv = "TTRPC_ADDRESS"
)

// handshake is what containerd says to the start action.
type handshake struct {
	// bootstrap says that the daemon is 2.3 or later.
	bootstrap    bool
	ttrpcAddress string
	socketDir    string
	options      *anypb.Any
}

func readInput() ([]byte, error) {
	input, err := io.ReadAll(io.LimitReader(os.Stdin, maxInput))
	if err != nil {
		return nil, fmt.Errorf("read stdin: %w", err)
	}
	return input, nil
}

// parseHandshake reads BootstrapParams, or the bare runtime options of an older daemon.
func parseHandshake(input []byte, in invocation) (handshake, error) {
	h := handshake{
		ttrpcAddress: cmp.Or(os.Getenv(ttrpcAddressEnv), in.address+".ttrpc"),
		socketDir:    filepath.Join(defaults.DefaultStateDir, "s"),
	}
	// Options can parse as BootstrapParams too, but not with this task's names.
	params := new(bootapi.BootstrapParams)
	if proto.Unmarshal(input, params) != nil || params.GetInstanceID() != in.id || params.GetNamespace() != in.namespace {
		var err error
		h.options, err = parseOptions(input)
		return h, err
	}

	h.bootstrap = true
	h.ttrpcAddress = cmp.Or(params.GetContainerdTtrpcAddress(), h.ttrpcAddress)
	h.socketDir = cmp.Or(params.GetSocketDir(), h.socketDir)
	for _, extension := range params.GetExtensions() {
		if v := extension.GetValue(); v.MessageIs(&options.Options{}) || v.MessageIs(&runtimeoptions.Options{}) {
			h.options = v
		}
	}
	return h, nil
}

func parseOptions(input []byte) (*anypb.Any, error) {
	options := new(anypb.Any)
	if err := proto.Unmarshal(input, options); err != nil {
		return nil, fmt.Errorf("stdin does not hold runtime options: %w", err)
	}
	return options, nil
}

// reply returns what tells containerd of the keeper's address.
func (h handshake) reply(address string) ([]byte, error) {
	// Every older daemon takes a bare address, and then speaks Task API v2.
	if !h.bootstrap {
		return []byte(address), nil
	}
	result := &bootapi.BootstrapResult{Version: 3, Protocol: "ttrpc", Address: address}
	// Saying that we handle no special mounts saves containerd asking with -info.
	if err := result.AddExtension(&types.MountCapabilities{}); err != nil {
		return nil, err
	}
	return proto.Marshal(result)
}
