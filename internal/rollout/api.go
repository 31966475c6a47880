package rollout

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"
)

const (
	credentialsDir = "/var/run/secrets/kubernetes.io/serviceaccount/"
	// requestTimeout bounds one try.
	requestTimeout = time.Minute
)

var (
	errNotFound = errors.New("not found")
	// errConflict means that the object is no longer the version that a patch names.
	errConflict = errors.New("the object has changed")
)

// An API leads to the API server. Kubernetes' Go client would double the module's dependencies for these few requests.
type API struct {
	URL       string
	Transport http.RoundTripper
	// TokenFile is read for each request, since the kubelet renews it.
	TokenFile string
}

// InPod returns the API with the pod's credentials.
func InPod() (API, error) {
	authority, err := os.ReadFile(credentialsDir + "ca.crt")
	trusted := x509.NewCertPool()
	trusted.AppendCertsFromPEM(authority)
	return API{
		URL:       "https://" + net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")),
		Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: trusted}},
		TokenFile: credentialsDir + "token",
	}, err
}

// metadata is what this package reads of any object.
type metadata struct {
	ResourceVersion   string
	CreationTimestamp time.Time
	Labels            map[string]string
}

// fields are a part of a merge patch, in which nil deletes.
type fields map[string]any

// call sends a request, and decodes the answer into reply. Either patch or reply may be nil.
func (a API) call(ctx context.Context, method, path string, patch fields, reply any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	answer, err := a.open(ctx, method, path, patch)
	if err != nil {
		return err
	}
	defer answer.Close()
	content, err := io.ReadAll(answer)
	if err != nil || reply == nil {
		return err
	}
	return json.Unmarshal(content, reply)
}

func (a API) open(ctx context.Context, method, path string, patch fields) (io.ReadCloser, error) {
	token, err := os.ReadFile(a.TokenFile)
	if err != nil {
		return nil, err
	}
	var body []byte
	if patch != nil {
		if body, err = json.Marshal(patch); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, a.URL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+string(token))
	if patch != nil {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := a.Transport.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("ask the API server at %s: %w", a.URL, err)
	}
	if response.StatusCode < http.StatusMultipleChoices {
		return response.Body, nil
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusNotFound:
		err = errNotFound
	case http.StatusConflict:
		err = errConflict
	default:
		var status struct{ Message string }
		_ = json.NewDecoder(response.Body).Decode(&status) // A proxy's answer may have no message.
		err = fmt.Errorf("%s: %s", response.Status, status.Message)
	}
	return nil, fmt.Errorf("%s %s: %w", method, path, err)
}
