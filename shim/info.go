package shim

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/features"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/runtime"
)

// info prints what containerd and CRI ask of a runtime before they use it.
func info(ctx context.Context) error {
	input, err := readInput()
	if err != nil {
		return err
	}
	given, err := parseOptions(input)
	if err != nil {
		return err
	}
	// containerd asks once, as it starts. A bad edit must not cost it the features until its next start.
	node, err := settings.Load(os.Getenv(settings.EnvPath))
	if err != nil {
		log.G(ctx).WithError(err).Warn("using the default settings")
	}
	options, err := node.WithOptions(given)
	if err != nil {
		return err
	}
	oci, err := runtime.Resolve(options, "", "", os.Getenv("PATH"))
	if err != nil {
		return err
	}

	result := &types.RuntimeInfo{
		Name:    runtimeName(filepath.Base(os.Args[0])),
		Version: &types.RuntimeVersion{Version: version.Version, Revision: version.Revision},
		// By this, sandboxctl doctor knows the shim under any name.
		Annotations: map[string]string{version.RuntimeName: version.Version},
	}
	if given.GetTypeUrl() != "" {
		result.Options = given
	}
	// Not every runtime has the command.
	if result.Features, err = runtimeFeatures(ctx, oci.Path); err != nil {
		log.G(ctx).WithError(err).Debug("the OCI runtime does not list its features")
	}
	reply, err := proto.Marshal(result)
	if err == nil {
		_, err = os.Stdout.Write(reply)
	}
	return err
}

// runtimeName is the name by which containerd finds an executable.
func runtimeName(executable string) string {
	rest, ok := strings.CutPrefix(executable, "containerd-shim-")
	if i := strings.LastIndexByte(rest, '-'); ok && i > 0 {
		return "io.containerd." + rest[:i] + "." + rest[i+1:]
	}
	return version.RuntimeName
}

func runtimeFeatures(ctx context.Context, path string) (*anypb.Any, error) {
	list, err := features.Of(ctx, path, os.Getenv("PATH"))
	if err != nil {
		return nil, err
	}
	typeurl.Register(list, "types.containerd.io", "opencontainers/runtime-spec", strconv.Itoa(specs.VersionMajor), "features", "Features")
	return typeurl.MarshalAnyToProto(list)
}
