package harness

import (
	"net"
	"path/filepath"
	"sync"
	"syscall"

	containerd "github.com/containerd/containerd/v2/client"
)

// A Proxy is a run of "sandboxctl proxy".
type Proxy struct {
	cmd  *Cmd
	wait func() error
}

// ProxyAddress is the socket of the node's proxy.
func (n *Node) ProxyAddress() string { return filepath.Join(n.Dir, "proxy.sock") }

// StartProxy starts the proxy, and stops it when the test ends.
func (f *Fixture) StartProxy(flags ...string) *Proxy {
	f.T.Helper()
	cmd := f.Command(f.Ctx, "sandboxctl", append([]string{"--address", f.Address(), "proxy", "--listen", f.ProxyAddress()}, flags...)...)
	var log Buffer
	cmd.Stderr = &log
	f.Must(cmd.Start())
	p := &Proxy{cmd, sync.OnceValue(cmd.Wait)}
	f.T.Cleanup(func() {
		_ = p.Stop(syscall.SIGKILL)
		if log.Len() > 0 {
			f.T.Errorf("the proxy reports: %s", &log)
		}
	})
	f.Must(Until(f.Ctx, func() error {
		conn, err := net.Dial("unix", f.ProxyAddress())
		if err != nil {
			return err
		}
		return conn.Close()
	}))
	return p
}

// Signal sends the proxy a signal.
func (p *Proxy) Signal(signal syscall.Signal) error { return p.cmd.Process.Signal(signal) }

// Stop sends the proxy a signal, and returns how it ended.
func (p *Proxy) Stop(signal syscall.Signal) error {
	_ = p.Signal(signal)
	return p.wait()
}

// ProxyClient returns containerd's client, with its default options, connected to the proxy.
func (f *Fixture) ProxyClient() *containerd.Client {
	f.T.Helper()
	client, err := containerd.New(f.ProxyAddress())
	f.Must(err)
	f.T.Cleanup(func() { _ = client.Close() })
	return client
}
