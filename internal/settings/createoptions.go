package settings

import (
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// decodeCreateOptions reads the task options that a containerd 1.7 client sends
// to every runtime but runc's. Their Go type left with containerd 2.0, but each
// field that a client sets lives on in runc's options under another number.
func decodeCreateOptions(message []byte) (*runcoptions.Options, error) {
	names := map[protowire.Number]protoreflect.Name{
		1: "no_pivot_root", 8: "no_new_keyring", 9: "shim_cgroup", 10: "io_uid", 11: "io_gid",
		12: "criu_work_path", 13: "criu_image_path",
	}
	options := new(runcoptions.Options)
	fields := options.ProtoReflect().Descriptor().Fields()
	var renumbered []byte
	for len(message) > 0 {
		number, wireType, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil, protowire.ParseError(size)
		}
		if name, known := names[number]; known {
			_, _, tagSize := protowire.ConsumeTag(message)
			renumbered = protowire.AppendTag(renumbered, fields.ByName(name).Number(), wireType)
			renumbered = append(renumbered, message[tagSize:size]...)
		}
		message = message[size:]
	}
	return options, proto.Unmarshal(renumbered, options)
}
