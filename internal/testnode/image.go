package testnode

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// ImageArchive returns the test image in the format of "docker save".
func ImageArchive(name, workloadPath string) ([]byte, error) {
	workload, err := os.ReadFile(workloadPath)
	if err != nil {
		return nil, err
	}
	layer, err := tarball(
		file{"workload", workload},
		file{"etc/passwd", []byte("root:x:0:0::/:/workload\n")},
		file{"etc/group", []byte("root:x:0:\n")},
	)
	if err != nil {
		return nil, err
	}
	config, err := json.Marshal(ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   ocispec.ImageConfig{Entrypoint: []string{"/workload"}, Cmd: []string{"pause"}},
		RootFS:   ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(layer)}},
	})
	if err != nil {
		return nil, err
	}
	manifest := fmt.Appendf(nil, `[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, name)
	return tarball(file{"manifest.json", manifest}, file{"config.json", config}, file{"layer.tar", layer})
}

type file struct {
	name    string
	content []byte
}

func tarball(files ...file) ([]byte, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, f := range files {
		headerErr := w.WriteHeader(&tar.Header{Name: f.name, Mode: 0o755, Size: int64(len(f.content))})
		if _, err := w.Write(f.content); headerErr != nil || err != nil {
			return nil, errors.Join(headerErr, err)
		}
	}
	err := w.Close()
	return archive.Bytes(), err
}

// WorkloadArgs is the command line, in the test image, that runs the steps.
func WorkloadArgs(steps string) []string {
	return append([]string{"/workload"}, strings.Fields(steps)...)
}
