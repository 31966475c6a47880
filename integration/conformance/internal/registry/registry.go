// Package registry is a read-only OCI registry that makes busybox stand-ins for
// the images that containerd's client tests and critest pull.
package registry

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"math/big"
	"net/http"
	"path"
	"runtime"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Hosts are the names under which the suites look for their images.
var Hosts = []string{"ghcr.io", "registry.k8s.io", "gcr.io", "k8s.gcr.io"}

// A Registry builds each image when it is first asked for.
type Registry struct {
	programs Programs
	base     layer

	mu    sync.Mutex
	tags  map[string]digest.Digest
	blobs map[digest.Digest]blob
}

type blob struct {
	mediaType string
	content   []byte
}

type layer struct {
	ocispec.Descriptor
	diffID digest.Digest
}

func New(programs Programs) *Registry {
	r := &Registry{programs: programs, tags: map[string]digest.Digest{}, blobs: map[digest.Digest]blob{}}
	r.base = r.addLayer(programs.base())
	return r
}

// ServeHTTP answers /v2/REPOSITORY/manifests/REFERENCE and /v2/REPOSITORY/blobs/DIGEST.
func (r *Registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	p := request.URL.Path
	id, b, ok := r.find(path.Base(path.Dir(path.Dir(p))), path.Base(p))
	if !ok {
		http.NotFound(w, request)
		return
	}
	w.Header().Set("Content-Type", b.mediaType)
	w.Header().Set("Docker-Content-Digest", id.String())
	http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(b.content))
}

func (r *Registry) find(name, reference string) (digest.Digest, blob, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	id, err := digest.Parse(reference)
	if err != nil {
		tagged := name + ":" + reference
		if r.tags[tagged] == "" {
			r.tags[tagged] = r.addImage(name, reference)
		}
		id = r.tags[tagged]
	}
	b, ok := r.blobs[id]
	return id, b, ok
}

// addImage returns the digest of the image's index, or none for an unknown image.
func (r *Registry) addImage(name, tag string) digest.Digest {
	config, files, known := r.programs.standIn(name, tag)
	if !known {
		return ""
	}
	layers := []layer{r.base}
	if files != nil {
		layers = append(layers, r.addLayer(files))
	}
	version := specs.Versioned{SchemaVersion: 2}
	platform := ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}
	image := ocispec.Image{Platform: platform, Config: config, RootFS: ocispec.RootFS{Type: "layers"}}
	manifest := ocispec.Manifest{Versioned: version, MediaType: ocispec.MediaTypeImageManifest}
	for _, l := range layers {
		image.RootFS.DiffIDs = append(image.RootFS.DiffIDs, l.diffID)
		manifest.Layers = append(manifest.Layers, l.Descriptor)
	}
	manifest.Config = r.add(ocispec.MediaTypeImageConfig, must(json.Marshal(image)))
	entry := r.add(manifest.MediaType, must(json.Marshal(manifest)))
	entry.Platform = &platform
	index := ocispec.Index{Versioned: version, MediaType: ocispec.MediaTypeImageIndex, Manifests: []ocispec.Descriptor{entry}}
	return r.add(index.MediaType, must(json.Marshal(index))).Digest
}

func (r *Registry) addLayer(files []file) layer {
	var raw, compressed bytes.Buffer
	archive := tar.NewWriter(&raw)
	for _, f := range files {
		header := &tar.Header{Name: f.name, Mode: f.mode, Size: int64(len(f.content)), Linkname: f.link}
		if f.link != "" {
			header.Typeflag = tar.TypeLink
		}
		check(archive.WriteHeader(header))
		must(archive.Write(f.content))
	}
	check(archive.Close())
	zip := must(gzip.NewWriterLevel(&compressed, gzip.BestSpeed))
	must(zip.Write(raw.Bytes()))
	check(zip.Close())
	return layer{r.add(ocispec.MediaTypeImageLayerGzip, compressed.Bytes()), digest.FromBytes(raw.Bytes())}
}

func (r *Registry) add(mediaType string, content []byte) ocispec.Descriptor {
	id := digest.FromBytes(content)
	r.blobs[id] = blob{mediaType, content}
	return ocispec.Descriptor{MediaType: mediaType, Digest: id, Size: int64(len(content))}
}

// Certificate makes a self-signed certificate for Hosts, and returns it also in the form that clients trust.
func Certificate() (certificate tls.Certificate, trusted []byte) {
	public, private, err := ed25519.GenerateKey(nil)
	check(err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), DNSNames: Hosts,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	der := must(x509.CreateCertificate(rand.Reader, template, template, public, private))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// check is for work in memory, which only a mistake in this package can fail.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
