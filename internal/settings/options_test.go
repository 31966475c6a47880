package settings

import (
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/anypb"
)

// pack encodes options as containerd's clients do.
func pack(t *testing.T, options any) *anypb.Any {
	t.Helper()
	packed, err := typeurl.MarshalAnyToProto(options)
	require.NoError(t, err)
	return packed
}

func body(t *testing.T, document string) *anypb.Any {
	t.Helper()
	return pack(t, &runtimeoptions.Options{ConfigBody: []byte(document)})
}

func TestOptionsInEveryForm(t *testing.T) {
	runc := &runcoptions.Options{
		BinaryName: "crun", Root: "/run/crun", ShimCgroup: "/shims",
		CriuImagePath: "/criu/image", CriuWorkPath: "/criu/work",
		SystemdCgroup: true, NoPivotRoot: true, NoNewKeyring: true, IoUid: 1000, IoGid: 1001,
	}
	prefixed, err := anypb.New(runc)
	require.NoError(t, err)
	node := Settings{Runtime: Runtime{BinaryName: "runc", Root: "/run/node", SystemdCgroup: new(false), IoUID: 5}}

	for name, tc := range map[string]struct {
		options  *anypb.Any
		fromRunc bool
	}{
		"runc":           {pack(t, runc), true},
		"runc, full URL": {prefixed, true},
		"body":           {body(t, runcSpelling), false},
		"body, ours":     {body(t, ourSpelling), false},
		"path wins":      {pack(t, &runtimeoptions.Options{ConfigPath: write(t, "\ufeff"+runcSpelling), ConfigBody: []byte("bad")}), false},
	} {
		t.Run(name, func(t *testing.T) {
			want := everyOption()
			want.FromRuncOptions = tc.fromRunc
			got, err := node.WithOptions(tc.options)
			require.NoError(t, err)
			assert.Equal(t, want, got)
			assert.False(t, *node.Runtime.SystemdCgroup, "a task changed the node's settings")
		})
	}
}

func TestOptionsOfAnOlderClient(t *testing.T) {
	// Fields 1 to 13 of containerd 1.7's CreateOptions. Those from 2 to 7 have no counterpart.
	const message = "\x08\x01\x10\x01\x18\x01\x20\x01\x28\x01\x32\x03net\x3a\x04soft\x40\x01\x4a\x06/shims\x50\xe8\x07\x58\xe9\x07" +
		"\x62\x0a/criu/work\x6a\x0b/criu/image"
	want := everyOption()
	node := Settings{Runtime: Runtime{BinaryName: want.BinaryName, Root: want.Root, SystemdCgroup: want.SystemdCgroup}}
	got, err := node.WithOptions(&anypb.Any{TypeUrl: createOptionsType, Value: []byte(message)})
	require.NoError(t, err)
	assert.Equal(t, want, got)

	_, err = node.WithOptions(&anypb.Any{TypeUrl: createOptionsType, Value: []byte(message[:len(message)-1])})
	assert.ErrorContains(t, err, "decode runtime options "+createOptionsType)
}

func TestSilentOptionsKeepTheNodeSettings(t *testing.T) {
	node := Settings{Runtime: everyOption()}
	for _, options := range []*anypb.Any{
		nil, {}, body(t, ""), pack(t, &runcoptions.Options{}),
		body(t, "BinaryName = ''\nRoot = ''\nCriuPath = ''\nTaskApiVersion = 0\nConfigPath = ''\nTypeUrl = 'any'"),
	} {
		got, err := node.WithOptions(options)
		require.NoError(t, err)
		assert.Equal(t, options.GetTypeUrl() == runcOptionsType, got.FromRuncOptions)
		got.FromRuncOptions = false
		assert.Equal(t, everyOption(), got)
	}
}

func TestTOMLOptionsTurnANodeSettingOff(t *testing.T) {
	got, err := Settings{Runtime: everyOption()}.WithOptions(body(t, "SystemdCgroup = false\nNoPivotRoot = false\nIoUid = 0"))
	require.NoError(t, err)
	want := everyOption()
	want.SystemdCgroup, want.NoPivotRoot, want.IoUID = new(false), false, 0
	assert.Equal(t, want, got)
}

func TestBadOptions(t *testing.T) {
	path := write(t, "IoUid = 'root'")
	for want, options := range map[string]*anypb.Any{
		`containerd's configuration: unknown key "Binary"`:  body(t, "Binary = 'crun'"),
		`key "SpoolLimit": holds for the whole node`:        body(t, "SpoolLimit = 1"),
		`key "config_path": cannot be set`:                  body(t, "config_path = '/a'"),
		path + `: key "IoUid"`:                              pack(t, &runtimeoptions.Options{ConfigPath: path}),
		path + ".absent: no such file":                      pack(t, &runtimeoptions.Options{ConfigPath: path + ".absent"}),
		"a.toml: ConfigPath must be absolute":               pack(t, &runtimeoptions.Options{ConfigPath: "a.toml"}),
		`have type "containerd.runc.v1.CheckpointOptions"`:  pack(t, &runcoptions.CheckpointOptions{Exit: true}),
		"decode runtime options containerd.runc.v1.Options": {TypeUrl: runcOptionsType, Value: []byte{0xff}},
		"decode runtime options runtimeoptions.v1.Options":  {TypeUrl: runtimeOptionsType, Value: []byte{0xff}},
	} {
		_, err := Default().WithOptions(options)
		assert.ErrorContains(t, err, want)
	}
}
