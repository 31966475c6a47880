package storm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/shimtest"
)

// Every version of containerd logs these as it begins to load its shims, and as CRI begins its recovery.
const (
	loadingShims  = "io.containerd.runtime.v2.task"
	recoveringCRI = "Start recovering state"
)

// A stop is one end of containerd, with the outage after it.
type stop struct {
	restart
	signalled, gone time.Time
	recoverSaid     string
	// over is the end of the outage, when only the containers that are named in alive still had a process.
	over  time.Time
	alive []string
	// someDying says that a process was ending then, and so could not be named.
	someDying bool
}

// A daemon stops and starts containerd, and tells the kubelet which of its calls that has cut off.
type daemon struct {
	node *kubenode.CRI
	// plain runs containerd without the harness's subscription, which a kubelet's node would not have.
	plain *shimtest.Node
	stops []*stop

	mu sync.Mutex
	// up is closed while CRI serves. Each stop replaces it.
	up chan struct{}
}

func takeOver(n *kubenode.CRI) *daemon {
	d := &daemon{node: n, plain: n.Node.Node, up: make(chan struct{})}
	n.Down(syscall.SIGTERM)
	n.Must(d.start(n.Ctx))
	return d
}

func (d *daemon) handBack() {
	_ = d.plain.StopContainerd(d.node.Ctx, syscall.SIGTERM) // It is down if the storm broke off.
	d.node.Must(d.outage(new(stop)))
	d.node.Up()
}

// inflict spreads the restarts evenly over the jobs. Each job sends on begun first, so neither gets far ahead.
func (d *daemon) inflict(ctx context.Context, restarts []restart, begun <-chan struct{}, jobs int) error {
	seen := 0
	admit := func(count int) {
		for ; seen < count && ctx.Err() == nil; seen++ {
			select {
			case <-begun:
			case <-ctx.Done():
			}
		}
	}
	for i, r := range restarts {
		s, end := &stop{restart: r}, d.stopStarting
		if r.after == "" {
			end = d.stopServing
			admit(1 + jobs*i/len(restarts))
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		d.stops = append(d.stops, s)
		if err := end(ctx, s); err != nil {
			return err
		}
		if err := d.outage(s); err != nil {
			return err
		}
		if i+1 == len(restarts) || restarts[i+1].after == "" {
			if err := d.start(ctx); err != nil {
				return err
			}
		}
	}
	admit(jobs)
	return nil
}

func (d *daemon) start(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, harness.Patience())
	defer cancel()
	if err := d.plain.StartContainerd(ctx); err != nil {
		return err
	}
	err := harness.Until(ctx, func() error {
		_, err := d.node.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
		return err
	})
	if err == nil {
		close(d.gate())
	}
	return err
}

func (d *daemon) stopServing(ctx context.Context, s *stop) error {
	time.Sleep(s.delay)
	d.mu.Lock()
	d.up = make(chan struct{})
	d.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, harness.Patience())
	defer cancel()
	s.signalled = time.Now()
	return d.plain.StopContainerd(ctx, s.signal)
}

// stopStarting starts a containerd, and stops it soon after it has logged a line.
func (d *daemon) stopStarting(ctx context.Context, s *stop) error {
	log, err := os.OpenFile(d.node.ContainerdLog(), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer log.Close()
	ctx, cancel := context.WithTimeout(ctx, harness.Patience())
	defer cancel()
	cmd := d.node.Command(ctx, d.node.Containerd[0], d.node.Containerd[1:]...)
	waiting, seen := context.WithCancel(ctx)
	defer seen()
	cmd.Stdout = io.MultiWriter(log, &lookout{text: []byte(s.after), found: seen})
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		return err
	}
	<-waiting.Done()
	time.Sleep(s.delay)
	s.signalled = time.Now()
	err = cmd.Process.Signal(s.signal)
	_ = cmd.Wait() // Any status will do.
	if err = errors.Join(err, ctx.Err()); err != nil {
		return fmt.Errorf("stop containerd after %q: %w", s.after, err)
	}
	return nil
}

// A lookout calls found once the text has been written to it.
type lookout struct {
	text, written []byte
	found         func()
}

func (l *lookout) Write(p []byte) (int, error) {
	if l.written = append(l.written[max(0, len(l.written)-len(l.text)):], p...); bytes.Contains(l.written, l.text) {
		l.found()
	}
	return len(p), nil
}

// outage runs recover, as every install does before containerd, and notes which containers are still there.
func (d *daemon) outage(s *stop) error {
	s.gone = time.Now()
	if harness.Runtime() != harness.StockRuntime {
		said, err := d.node.RecoverCommand().CombinedOutput()
		if s.recoverSaid = string(bytes.TrimSpace(said)); err != nil {
			return fmt.Errorf("sandboxctl recover: %w: %s", err, said)
		}
	}
	for _, p := range d.node.Processes() {
		if i := slices.Index(p.Args, "stamp"); i >= 0 {
			s.alive = append(s.alive, p.Args[i+1])
		}
		s.someDying = s.someDying || p.Name == "workload" && len(p.Args) == 0
	}
	s.over = time.Now()
	return nil
}

func (d *daemon) gate() chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.up
}

// errCut marks the failure of a call during which containerd was stopped.
var errCut = errors.New("cut off by a stop")

// call waits until CRI serves, and makes a call once.
func (d *daemon) call(ctx context.Context, call func(context.Context) error) error {
	up := d.gate()
	select {
	case <-up:
	case <-ctx.Done():
		return ctx.Err()
	}
	limited, cancel := context.WithTimeout(ctx, harness.Patience())
	defer cancel()
	err := call(limited)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err != nil && d.gate() != up {
		return fmt.Errorf("%w: %w", errCut, err)
	}
	return err
}

// persist repeats a call for as long as stops cut it off.
func (d *daemon) persist(ctx context.Context, call func(context.Context) error) error {
	for {
		if err := d.call(ctx, call); !errors.Is(err, errCut) {
			return err
		}
	}
}
