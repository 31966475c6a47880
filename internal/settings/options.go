package settings

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

const (
	runcOptionsType    = "containerd.runc.v1.Options"
	runtimeOptionsType = "runtimeoptions.v1.Options"
	createOptionsType  = "containerd.linux.runc.CreateOptions"
)

// WithOptions overlays the node's runtime settings with a task's options,
// which are absent, runc's protobuf type or its forerunner, or containerd's
// generic type with TOML in its body or in a file.
func (s Settings) WithOptions(options *anypb.Any) (Runtime, error) {
	url := options.GetTypeUrl()
	name := url[strings.LastIndexByte(url, '/')+1:]
	switch {
	case name == runcOptionsType:
		var o runcoptions.Options
		if err := proto.Unmarshal(options.GetValue(), &o); err != nil {
			return Runtime{}, fmt.Errorf("decode runtime options %s: %w", name, err)
		}
		return s.Runtime.withRuncOptions(&o), nil
	case len(options.GetValue()) == 0: // no field is set, whatever the type
		return s.Runtime, nil
	case name == runtimeOptionsType:
		var o runtimeoptions.Options
		if err := proto.Unmarshal(options.GetValue(), &o); err != nil {
			return Runtime{}, fmt.Errorf("decode runtime options %s: %w", name, err)
		}
		return s.Runtime.withTOML(&o)
	case name == createOptionsType:
		o, err := decodeCreateOptions(options.GetValue())
		if err != nil {
			return Runtime{}, fmt.Errorf("decode runtime options %s: %w", name, err)
		}
		r := s.Runtime.withRuncOptions(o)
		r.FromRuncOptions = false // This type says nothing of the cgroup driver.
		return r, nil
	default:
		return Runtime{}, fmt.Errorf("runtime options have type %q: want %s or %s", url, runcOptionsType, runtimeOptionsType)
	}
}

func (r Runtime) withRuncOptions(o *runcoptions.Options) Runtime {
	r.BinaryName = cmp.Or(o.GetBinaryName(), r.BinaryName)
	r.Root = cmp.Or(o.GetRoot(), r.Root)
	r.ShimCgroup = cmp.Or(o.GetShimCgroup(), r.ShimCgroup)
	r.CriuImagePath = cmp.Or(o.GetCriuImagePath(), r.CriuImagePath)
	r.CriuWorkPath = cmp.Or(o.GetCriuWorkPath(), r.CriuWorkPath)
	r.NoPivotRoot = r.NoPivotRoot || o.GetNoPivotRoot()
	r.NoNewKeyring = r.NoNewKeyring || o.GetNoNewKeyring()
	r.IoUID = cmp.Or(o.GetIoUid(), r.IoUID)
	r.IoGID = cmp.Or(o.GetIoGid(), r.IoGID)
	if o.GetSystemdCgroup() {
		r.SystemdCgroup = new(true)
	}
	r.FromRuncOptions = true
	return r
}

func (r Runtime) withTOML(o *runtimeoptions.Options) (Runtime, error) {
	origin, data := "runtime options table in containerd's configuration", o.GetConfigBody()
	if path := o.GetConfigPath(); path != "" {
		// The client's working directory is not the shim's.
		if !filepath.IsAbs(path) {
			return Runtime{}, fmt.Errorf("runtime options file %s: ConfigPath must be absolute", path)
		}
		var err error
		if data, err = readFile(path); err != nil {
			return Runtime{}, fmt.Errorf("read runtime options: %w", err)
		}
		origin = "runtime options file " + path
	}
	if err := decode(data, r.optionKeys()); err != nil {
		return Runtime{}, fmt.Errorf("%s: %w", origin, err)
	}
	return r, nil
}
