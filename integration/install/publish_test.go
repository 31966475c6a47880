//go:build install && publish

package install

import (
	"context"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// startRegistry serves a registry with TLS and a password on the host's loopback, and logs in to it as Docker would.
func (h host) startRegistry(crane string) (address string) {
	const plain = "127.0.0.1:5000"
	storage := h.Command(h.Ctx, crane, "registry", "serve", "--address", plain)
	h.Must(storage.Start())
	h.T.Cleanup(func() { _, _ = storage.Process.Kill(), storage.Wait() })
	dial := func(context.Context, string, string) (conn net.Conn, err error) {
		err = h.Do(func() error {
			conn, err = net.Dial("tcp", plain)
			return err
		})
		return conn, err
	}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: plain})
	proxy.Transport = &http.Transport{DialContext: dial}
	h.Eventually("the registry listens", func() bool {
		conn, err := dial(h.Ctx, "", "")
		return err == nil && conn.Close() == nil
	})

	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "secret" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		proxy.ServeHTTP(w, r)
	}))
	h.Must(front.Listener.Close())
	h.Must(h.Do(func() (err error) {
		front.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	front.StartTLS()
	h.T.Cleanup(front.Close)

	address = front.Listener.Addr().String()
	authority, docker := filepath.Join(h.Dir, "ca.pem"), filepath.Join(h.Dir, ".docker")
	h.Must(os.WriteFile(authority, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw}), 0o644))
	h.Must(os.MkdirAll(docker, 0o700))
	login := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, address, base64.StdEncoding.EncodeToString([]byte("test:secret")))
	h.Must(os.WriteFile(filepath.Join(docker, "config.json"), []byte(login), 0o600))
	h.Environ = append(h.Environ, "SSL_CERT_FILE="+authority, "HOME="+h.Dir)
	return address
}

// The host has no network, so a key stands in for the workflow's identity, and a bare repository for origin.
func TestPublish(t *testing.T) {
	h := newHost(t)
	tools := filepath.Join(harness.ToolsDir(), "../release")
	tool := func(name string) string { return filepath.Join(tools, "bin", name) }
	registry := h.startRegistry(tool("crane")) + "/team"
	image, chart := registry+"/"+packageName, registry+"/charts/"+packageName
	h.Environ = append(h.Environ, "COSIGN_PASSWORD=", "COSIGN_FLAGS=--key "+h.Dir+"/cosign.key --use-signing-config=false --tlog-upload=false")
	h.Output(tool("cosign"), "generate-key-pair")

	r, origin := newRepository(t, filepath.Join(h.Dir, "source"), ":!.tools"), filepath.Join(h.Dir, "origin")
	r.commit("2026-01-01T00:00:00Z")
	r.git("init", "--quiet", "--bare", origin)
	r.git("remote", "add", "origin", origin)
	publish := func(version string) (string, error) {
		out, err := h.Command(h.Ctx, "make", "-C", r.dir, "publish", "REGISTRY="+registry, "VERSION="+version,
			"DIST_ARCHES="+runtime.GOARCH, "DIST_TRIMPATH=false", "RELEASE_TOOLS="+tools, "TOOLS="+harness.ToolsDir(),
			"--assume-old="+filepath.Join(harness.ToolsDir(), "nfpm")).CombinedOutput()
		return string(out), err
	}

	for version, cause := range map[string]string{"0.3.0": "not a clean checkout of the tag v0.3.0", "0.4.0": "VERSION says 0.3.0"} {
		out, err := publish(version)
		require.Error(t, err)
		assert.Contains(t, out, cause)
	}
	assert.Empty(t, r.git("ls-remote", "origin"))
	assert.Empty(t, h.Output(tool("crane"), "catalog", strings.TrimSuffix(registry, "/team")))

	r.git("tag", "v0.3.0")
	// The second run stands for one that follows a failure.
	for range 2 {
		out, err := publish("0.3.0")
		require.NoError(t, err, out)
	}
	assert.Equal(t, r.git("rev-parse", "HEAD")+"\trefs/tags/steady/v0.3.0", r.git("ls-remote", "origin"))

	dist := release(filepath.Join(r.dir, "dist"))
	checked := run(t, string(dist), "sha256sum", "--check", "SHA256SUMS")
	for _, suffix := range []string{".deb", ".rpm", ".tar.gz", ".oci.tar", ".tgz", "linux-" + runtime.GOARCH + ".spdx.json", "image-" + runtime.GOARCH + ".spdx.json"} {
		assert.Contains(t, checked, suffix+": OK")
		if strings.HasSuffix(suffix, ".json") {
			assert.Contains(t, read(t, dist.file(t, suffix)), "pkg:golang/github.com/containerd/ttrpc@v")
		}
	}
	withKey := []string{"--key", "cosign.pub", "--insecure-ignore-tlog"}
	h.Output(tool("cosign"), append([]string{"verify-blob", dist.file(t, "SUMS"), "--bundle", dist.file(t, ".sigstore.json")}, withKey...)...)
	for _, signed := range []string{image, chart} {
		h.Output(tool("cosign"), append([]string{"verify", signed + ":0.3.0"}, withKey...)...)
	}

	assert.Contains(t, h.Output("helm", "template", "oci://"+chart, "--version", "0.3.0"), "image: "+image+":0.3.0\n")
	h.Output("ctr", "images", "pull", "--local", "--user", "test:secret", image+":0.3.0")
	assert.Contains(t, h.Output("ctr", "run", "--rm", image+":0.3.0", "pulled", "sandbox-installer", "--version"), " 0.3.0\n")
}
