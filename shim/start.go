package shim

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	goruntime "runtime"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/pkg/schedcore"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/runtime/warmup"
)

// addressFile is where containerd 1.7 looks for a shim when it restarts.
const addressFile = "address"

// start finds or starts the pod's keeper, and prints its address. containerd
// parses stdout and stderr together, so it prints nothing else unless it fails.
func start(ctx context.Context, in invocation) error {
	if err := in.validate(); err != nil {
		return err
	}
	var err error
	if in.address, err = absoluteAddress(in.address); err != nil {
		return fmt.Errorf("-address: %w", err)
	}
	if err = provideKeeper(ctx, in); err != nil {
		if dir, dirErr := rendezvous.For(in.address); dirErr == nil {
			refusal.Count(dir, cmp.Or(refusal.CauseOf(err), refusal.Keeper))
		}
	}
	return err
}

func provideKeeper(ctx context.Context, in invocation) error {
	input, err := readInput()
	if err != nil {
		return err
	}
	h, err := parseHandshake(input, in)
	if err != nil {
		return refusal.Options.Wrap(err)
	}
	if h.ttrpcAddress, err = absoluteAddress(h.ttrpcAddress); err != nil {
		return fmt.Errorf("containerd's ttrpc address: %w", err)
	}
	spec, err := bundle.Dir(".").Spec()
	if errors.Is(err, os.ErrNotExist) {
		// containerd writes no spec when it starts a shim for the Sandbox API.
		err = fmt.Errorf(`%w; if the CRI handler has sandboxer = "shim", remove that line: this shim serves tasks, not containerd's Sandbox API`, err)
	}
	if err != nil {
		return refusal.Spec.Wrap(err)
	}
	node, err := settings.Load(os.Getenv(settings.EnvPath))
	if err != nil {
		return refusal.Settings.Wrap(err)
	}
	options, err := node.WithOptions(h.options)
	if err != nil {
		return refusal.Options.Wrap(err)
	}
	if warmup.HelpsCreate(options.BinaryName) {
		control.ExpectCreate(in.address)
	}

	in.id = spec.Group(in.id)
	socket, err := joinOrStart(ctx, socketPath(h.socketDir, in), func(socket string, listener, stdin *os.File) error {
		return startKeeper(in, h, options.ShimCgroup, bundle.Dir(".").Log(), socket, listener, stdin)
	})
	if err != nil {
		return err
	}

	// If this fails, a keeper that nobody connects to leaves by itself.
	address := "unix://" + socket
	if err := os.WriteFile(addressFile, []byte(address), 0o600); err != nil {
		return err
	}
	reply, err := h.reply(address)
	if err == nil {
		_, err = os.Stdout.Write(reply)
	}
	return err
}

func startKeeper(in invocation, h handshake, shimCgroup, logFIFO, socket string, listener, stdin *os.File) error {
	shim, keeper, err := findExecutables()
	if err != nil {
		return err
	}
	serverArgs := []string{shim, "-address", in.address, "-ttrpc-address", h.ttrpcAddress}
	var cgroup runtime.Cgroup
	if shimCgroup != "" {
		if cgroup, err = runtime.CgroupAt(shimCgroup); err != nil {
			return fmt.Errorf("ShimCgroup: %w", err)
		}
		// The server belongs to no pod, and goes back to containerd's cgroup.
		ours, err := runtime.CgroupOf(os.Getpid())
		if err != nil {
			return err
		}
		encoded, _ := json.Marshal(ours)
		serverArgs = append(serverArgs, "-cgroup", string(encoded))
	}

	args := []string{"-namespace", in.namespace, "-id", in.id, "-address", in.address, "-socket", socket}
	if in.debug {
		args = append(args, "-debug")
	}
	cmd := exec.Command(keeper, args...)
	cmd.Dir = "/"
	// The server learns from each keeper's environment where that pod's events go.
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1", ttrpcAddressEnv+"="+h.ttrpcAddress,
		wire.ServerEnv+"="+strings.Join(append(serverArgs, "serve"), "\n"))
	cmd.Stdin, cmd.ExtraFiles = stdin, []*os.File{listener}
	cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	// With both ends and without blocking, a write neither fails nor waits while containerd is away.
	if fd, err := unix.Open(logFIFO, unix.O_RDWR|unix.O_APPEND|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
		log := os.NewFile(uintptr(fd), "log")
		defer log.Close()
		cmd.Stderr = log
	}

	// The keeper inherits these two, from this thread.
	if err := outrankParentForOOM(); err != nil {
		return err
	}
	goruntime.LockOSThread()
	defer goruntime.UnlockOSThread()
	if os.Getenv("SCHED_CORE") != "" {
		if err := schedcore.Create(schedcore.ProcessGroup); err != nil {
			return fmt.Errorf("SCHED_CORE: turn on core scheduling: %w", err)
		}
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start the keeper: %w", err)
	}
	if shimCgroup != "" {
		if err := cgroup.Add(cmd.Process.Pid); err != nil {
			_ = cmd.Process.Kill()
			return fmt.Errorf("ShimCgroup: join %s: %w", shimCgroup, err)
		}
	}
	return nil
}

// findExecutables returns the path by which the shim is installed, which may be
// a link that an upgrade will turn, and the keeper's.
func findExecutables() (shim, keeper string, err error) {
	target, err := os.Executable()
	if err != nil {
		return "", "", err
	}
	if shim = os.Args[0]; !filepath.IsAbs(shim) {
		shim = target
	}
	// The last is for a copy of the shim alone, named by runtime_path.
	for _, name := range []string{beside(target), beside(shim), version.KeeperBinary} {
		if keeper, err = exec.LookPath(name); err == nil {
			return shim, keeper, nil
		}
	}
	return "", "", fmt.Errorf("%s is neither beside %s nor on containerd's PATH: install it", version.KeeperBinary, shim)
}

func beside(shim string) string { return filepath.Join(filepath.Dir(shim), version.KeeperBinary) }

// outrankParentForOOM makes the kernel prefer us to containerd as a victim, by the least amount.
func outrankParentForOOM() error {
	const maxScore = 1000
	const path = "/proc/self/oom_score_adj" // as inherited from containerd
	content, err := os.ReadFile(path)
	if err != nil {
		return fmt.Errorf("read the OOM score: %w", err)
	}
	score, err := strconv.Atoi(strings.TrimSpace(string(content)))
	if err == nil {
		err = os.WriteFile(path, []byte(strconv.Itoa(min(score+1, maxScore))), 0)
	}
	// Without the privilege, as when rootless, the inherited score has to do.
	if err != nil && !errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("set the OOM score: %w", err)
	}
	return nil
}
