package kubenode

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The tests speak JSON to the API server, since Kubernetes' Go client takes longer to compile than they take to run.

const (
	apiServer = "https://127.0.0.1:6443"
	serviceIP = "10.96.0.1"
	// Pods and Jobs are the API's paths for the default namespace.
	Pods = "/api/v1/namespaces/default/pods"
	Jobs = "/apis/batch/v1/namespaces/default/jobs"
)

// ErrNotFound is the API server's answer for an object that does not exist.
var ErrNotFound = errors.New("not found")

// makeCredentials writes a certificate, an administrator's token and a kubeconfig.
func (c *Cluster) makeCredentials() {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	c.Must(err)
	template := &x509.Certificate{NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{net.ParseIP(NodeName), net.ParseIP(serviceIP)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	c.Must(err)
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	c.token = rand.Text()
	c.write("cert", string(certificate))
	c.write("key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	c.write("tokens", c.token+",admin,admin,system:masters\n")
	c.write("kubeconfig", fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: test,
  contexts: [{name: test, context: {cluster: test, user: test}}],
  clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}],
  users: [{name: test, user: {token: %q}}]}`, apiServer, c.file("cert"), c.token))

	trusted := x509.NewCertPool()
	trusted.AppendCertsFromPEM(certificate)
	c.api = &http.Client{Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: trusted},
		DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
			err = c.Do(func() error {
				conn, err = net.Dial(network, address)
				return err
			})
			return conn, err
		},
	}}
}

// APIServer returns what a client with a token of its own needs.
func (c *Cluster) APIServer() (url string, _ http.RoundTripper) { return apiServer, c.api.Transport }

// Call sends a request to the API server, and decodes the answer into reply. Either may be nil.
func (c *Cluster) Call(method, path string, body Object, reply any) error {
	var content []byte
	if body != nil {
		var err error
		if content, err = json.Marshal(body); err != nil {
			return err
		}
	}
	request, err := http.NewRequestWithContext(c.Ctx, method, apiServer+path, bytes.NewReader(content))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+c.token)
	request.Header.Set("Content-Type", "application/json")
	response, err := c.api.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch content, err = io.ReadAll(response.Body); {
	case response.StatusCode == http.StatusNotFound:
		return fmt.Errorf("%s: %w", path, ErrNotFound)
	case response.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, content)
	case err != nil || reply == nil:
		return err
	}
	return json.Unmarshal(content, reply)
}

// An Object is a part of a manifest.
type Object map[string]any

// With sets a field, whose path has dots between its parts, and returns the object.
func (o Object) With(path string, value any) Object {
	if first, rest, nested := strings.Cut(path, "."); nested {
		inner, _ := o[first].(Object)
		if inner == nil {
			inner = Object{}
		}
		path, value = first, inner.With(rest, value)
	}
	o[path] = value
	return o
}

// Container describes a container that runs the workload's steps.
func (c *Cluster) Container(name, steps string) Object {
	return Object{
		"name": name, "image": harness.Image, "imagePullPolicy": "Never", "args": strings.Fields(steps),
		"volumeMounts": []Object{{"name": "shared", "mountPath": "/shared"}},
	}
}

// Pod describes a pod that is never restarted. It is on the node's network, so it needs no CNI plugins.
func (c *Cluster) Pod(name string, containers ...Object) Object {
	return Object{"apiVersion": "v1", "kind": "Pod", "metadata": Object{"name": name}, "spec": Object{
		"nodeName": NodeName, "hostNetwork": true, "restartPolicy": "Never", "dnsPolicy": "Default", "containers": containers,
		"volumes": []Object{{"name": "shared", "hostPath": Object{"path": c.SharedDir()}}},
	}}
}

// Job describes a Job that runs a pod, and has its name.
func (c *Cluster) Job(pod Object) Object {
	return Object{"apiVersion": "batch/v1", "kind": "Job", "metadata": pod["metadata"]}.With("spec.template.spec", pod["spec"])
}

// Create creates pods and Jobs.
func (c *Cluster) Create(objects ...Object) {
	c.T.Helper()
	for _, o := range objects {
		c.Must(c.Call(http.MethodPost, map[any]string{"Pod": Pods, "Job": Jobs}[o["kind"]], o, nil))
	}
}

// Pod is what the tests read of a pod.
type Pod struct {
	Metadata struct{ Name, UID string }
	Status   struct {
		Phase, Reason, Message                   string
		Conditions                               []Condition
		InitContainerStatuses, ContainerStatuses []ContainerStatus
	}
}

// Condition is one of a node's, a pod's or a Job's.
type Condition struct{ Type, Status, Reason string }

// ContainerStatus is the kubelet's report of a container.
type ContainerStatus struct {
	Name, ContainerID string
	RestartCount      int
	Ready             bool
	State             struct {
		Running    *struct{}
		Terminated *Termination
	}
}

// ID is containerd's name for the container.
func (s ContainerStatus) ID() string { return strings.TrimPrefix(s.ContainerID, "containerd://") }

// Termination is how a container ended. Its time is in whole seconds.
type Termination struct {
	ExitCode        int
	Reason, Message string
	FinishedAt      time.Time
}

// AwaitPod waits until a pod meets a condition, and returns it.
func (c *Cluster) AwaitPod(name, what string, condition func(Pod) bool) (pod Pod) {
	c.T.Helper()
	c.await(func() error {
		pod = Pod{}
		err := c.Call(http.MethodGet, Pods+"/"+name, nil, &pod)
		if err == nil && !condition(pod) {
			status, _ := json.Marshal(pod.Status)
			err = fmt.Errorf("pod %s is not %s: %s", name, what, status)
		}
		return err
	})
	return pod
}

// AwaitPhase waits until a pod is in a phase or has ended, and fails the test in the second case.
func (c *Cluster) AwaitPhase(name, phase string) Pod {
	c.T.Helper()
	pod := c.AwaitPod(name, phase, func(p Pod) bool {
		return p.Status.Phase == phase || p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed"
	})
	if pod.Status.Phase != phase {
		status, _ := json.Marshal(pod.Status)
		c.T.Fatalf("pod %s is not %s: %s", name, phase, status)
	}
	return pod
}

// PodsOf lists the pods that a Job has made.
func (c *Cluster) PodsOf(job string) []Pod {
	c.T.Helper()
	var list struct{ Items []Pod }
	c.Must(c.Call(http.MethodGet, Pods+"?labelSelector=job-name="+job, nil, &list))
	return list.Items
}

// AwaitJob waits for a Job's end, and returns the condition that tells of it: Complete or Failed.
func (c *Cluster) AwaitJob(name string) (end Condition) {
	c.T.Helper()
	c.await(func() error {
		var job struct {
			Status struct{ Conditions []Condition }
		}
		err := c.Call(http.MethodGet, Jobs+"/"+name, nil, &job)
		for _, end = range job.Status.Conditions {
			if end.Type == "Complete" || end.Type == "Failed" {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("the Job %s has not ended", name))
	})
	return end
}
