package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/conformance/internal/registry"
	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

const (
	stockShim = "containerd-shim-runc-v2"
	cniDir    = "/usr/lib/cni"
	// These are on the node's own /run.
	trustedCertificate = "/run/registry.pem"
	scratchDir         = "/run/tmp"
)

var systemPath = []string{"/usr/sbin", "/usr/bin", "/sbin", "/bin"}

// prerequisites checks for the programs that the suites run, and makes their images.
func prerequisites() (*registry.Registry, error) {
	const remedy = `on Debian or Ubuntu, run "make compat-packages"`
	if err := os.Setenv("PATH", strings.Join(systemPath, ":")); err != nil {
		return nil, err
	}
	for _, program := range []string{"busybox", "iptables", "ip", "lsof", "mkfs.xfs", cniDir + "/bridge"} {
		if _, err := exec.LookPath(program); err != nil {
			return nil, fmt.Errorf("%w: %s", err, remedy)
		}
	}
	list := exec.Command("busybox", "--list")
	applets, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("list busybox's applets: %w", err)
	}
	if exec.Command("ldd", list.Path).Run() == nil {
		return nil, fmt.Errorf("%s is not static: %s", list.Path, remedy)
	}
	programs := registry.Programs{Applets: strings.Fields(string(applets))}
	if programs.Busybox, err = os.ReadFile(list.Path); err != nil {
		return nil, err
	}
	if programs.Guest, err = os.ReadFile(filepath.Join(filepath.Dir(harness.Workload()), "guest")); err != nil {
		return nil, fmt.Errorf(`%w: run "make conformance"`, err)
	}
	return registry.New(programs), nil
}

// execute runs the suite in a node of its own.
func (s suite) execute(ctx context.Context, images http.Handler, logs, focus string) (_ []result, err error) {
	if err := errors.Join(os.RemoveAll(logs), os.MkdirAll(logs, 0o755)); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, harness.Scaled(15*time.Minute))
	defer cancel()
	node, err := harness.Start(ctx, harness.Options{
		NoContainerd: true, CRI: true, Debug: true, Config: s.config,
		// The stock shim is not on this PATH, so nothing can fall back to it.
		Path: systemPath,
		Env:  []string{"SSL_CERT_FILE=" + trustedCertificate, "TMPDIR=" + scratchDir},
	})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, node.Close()) }()
	if err := s.install(node); err != nil {
		return nil, err
	}
	if err := shieldHost(node); err != nil {
		return nil, err
	}
	server, err := serveImages(node, images)
	if err != nil {
		return nil, err
	}
	defer server.Close()
	return s.run(ctx, node, logs, focus)
}

// install copies the programs into the node, where shieldHost cannot hide them.
func (s suite) install(node *harness.Node) error {
	runtime, err := harness.OCIRuntime()
	if err != nil {
		return err
	}
	sources := map[string]string{"runc": runtime}
	for _, name := range append([]string{"containerd", "ctr"}, s.programs...) {
		sources[name] = filepath.Join(harness.ToolsDir(), name)
	}
	if harness.Runtime() == harness.StockRuntime {
		sources[stockShim] = filepath.Join(harness.ToolsDir(), stockShim)
	} else {
		for _, name := range []string{version.ShimBinary, version.KeeperBinary} {
			sources[name] = filepath.Join(harness.ShimDir(), name)
		}
		if s.namesRunc {
			sources[stockShim] = sources[version.ShimBinary]
		}
	}
	for name, source := range sources {
		if err := harness.Install(source, filepath.Join(node.BinDir(), name)); err != nil {
			return err
		}
	}
	node.SetContainerd(filepath.Join(node.BinDir(), "containerd"))
	return nil
}

// shieldHost gives the node its own copy of each directory that the suites, containerd and CNI write to by a fixed name.
func shieldHost(node *harness.Node) error {
	dir := func(name string) string { return filepath.Join(node.Dir, name) }
	for _, name := range []string{"etc", "etc-work", "lib", "opt", "tmp"} {
		if err := os.Mkdir(dir(name), 0o755); err != nil {
			return err
		}
	}
	if err := node.Mount("overlay", "/etc", "overlay", 0, "lowerdir=/etc,upperdir="+dir("etc")+",workdir="+dir("etc-work")); err != nil {
		return err
	}
	for name, target := range map[string]string{"lib": "/var/lib", "opt": "/opt", "tmp": scratchDir} {
		if err := node.Mount(dir(name), target, "", unix.MS_BIND, ""); err != nil {
			return err
		}
		// A peer group of its own, or each mount below it would also show below its source.
		if err := errors.Join(node.Mount("", target, "", unix.MS_PRIVATE, ""), node.Mount("", target, "", unix.MS_SHARED, "")); err != nil {
			return err
		}
	}
	hostname, err := os.Hostname()
	return errors.Join(err,
		os.Chmod(dir("tmp"), 0o777|os.ModeSticky),
		replaceFile(node, "/etc/hosts", "127.0.0.1 localhost "+hostname+" "+strings.Join(registry.Hosts, " ")+"\n"),
		replaceFile(node, "/etc/resolv.conf", "nameserver 127.0.0.1\n"),
	)
}

// replaceFile does not write through a symbolic link, which might lead out of the node's copy.
func replaceFile(node *harness.Node, path, content string) error {
	return node.Do(func() error {
		return errors.Join(os.RemoveAll(path), os.WriteFile(path, []byte(content), 0o644))
	})
}

func serveImages(node *harness.Node, images http.Handler) (*http.Server, error) {
	certificate, trusted := registry.Certificate()
	if err := replaceFile(node, trustedCertificate, string(trusted)); err != nil {
		return nil, err
	}
	var listener net.Listener
	if err := node.Do(func() (err error) {
		listener, err = net.Listen("tcp4", "127.0.0.1:443")
		return err
	}); err != nil {
		return nil, err
	}
	server := &http.Server{Handler: images}
	go func() {
		_ = server.Serve(tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{certificate}}))
	}()
	return server, nil
}

// runLogged runs a program in the node, with its stdout and stderr in files.
func runLogged(cmd *harness.Cmd, stdout, stderr string) error {
	out, err := os.OpenFile(stdout, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer out.Close()
	errs, err := os.OpenFile(stderr, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer errs.Close()
	cmd.Stdout, cmd.Stderr = out, errs
	return cmd.Run()
}
