package installer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"maps"
	"regexp"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

const pollInterval = 250 * time.Millisecond

// A configChange takes containerd from the handlers that it serves to those of a plan.
type configChange struct {
	served discovery.Handlers
	want   role
	plan
}

func (c configChange) needsRestart() bool { return !sameForShim(c.served, c.handlers) }

// sameForShim compares the handlers that lead to the shim. The others are not ours to restart containerd for.
func sameForShim(a, b discovery.Handlers) bool {
	outline := func(h discovery.Handlers) string {
		if !h.DefaultIsOurs() {
			h.Default = ""
		}
		ours := map[string]discovery.Handler{}
		maps.Copy(ours, h.Runtimes)
		maps.DeleteFunc(ours, func(_ string, handler discovery.Handler) bool { return !handler.IsOurs() })
		// In JSON, a number from CRI's status equals one from a file.
		text, _ := json.Marshal(discovery.Handlers{Default: h.Default, Runtimes: ours})
		return string(text)
	}
	return outline(a) == outline(b)
}

func (n *node) configure(ctx context.Context, want role) error {
	c, err := n.planChange(ctx, want)
	if err != nil {
		return err
	}
	return n.change(ctx, c, func(context.Context) error { return nil })
}

func (n *node) planChange(ctx context.Context, want role) (c configChange, err error) {
	c.want = want
	if c.served, err = n.served(ctx); err != nil {
		return c, err
	}
	if c.plan, err = n.plan(ctx, want); err != nil || !c.needsRestart() {
		return c, err
	}
	return c, n.checkRestart(ctx)
}

// change writes the files. If containerd must be restarted for them, it goes back unless the result passes a test.
func (n *node) change(ctx context.Context, c configChange, test func(context.Context) error) error {
	undo, err := c.write()
	if err != nil || !c.needsRestart() {
		return err
	}
	log.Printf("restarting containerd, after which the handler is %s", c.want)
	failure := n.restart(ctx, c.plan)
	if rewritten, ok := errors.AsType[rewrittenError](failure); ok {
		// containerd runs without our edit already.
		_, err := apply(slices.DeleteFunc(undo, func(f file) bool { return f.path == rewritten.path }))
		return errors.Join(fmt.Errorf("%w: %w", ErrRestartFailed, failure), err)
	} else if failure != nil {
		failure = fmt.Errorf("containerd did not return, and its log has the cause: %w", failure)
	} else if failure = test(ctx); failure == nil {
		return nil
	}

	log.Printf("putting the old configuration back: %v", failure)
	// The files that were on disk are only the second choice, since an interrupted run may have written them.
	back, err := n.plan(ctx, roleIn(c.served))
	if err != nil || !sameForShim(back.handlers, c.served) {
		back = plan{files: undo, handlers: c.served}
	}
	if _, err = back.write(); err == nil {
		err = n.restart(ctx, back)
	}
	if err != nil {
		return fmt.Errorf("%w (%w), and so has the old one (%w)", ErrRestartFailed, failure, err)
	}
	return fmt.Errorf("%w (%w); it runs with the old one again", ErrRestartFailed, failure)
}

// checkRestart makes sure that there is a way to restart containerd, and that pods survive it.
func (n *node) checkRestart(ctx context.Context) error {
	if n.RestartCommand != "" {
		return nil
	}
	if n.containerd.Unit == "" {
		return errors.New("containerd must be restarted, but is not a service of systemd: give a restart command")
	}
	mode, err := run(ctx, "systemctl", "show", "--value", "--property=KillMode", n.containerd.Unit)
	if err == nil && mode != "process" && mode != "none" {
		err = fmt.Errorf("%s has KillMode=%s, so a restart would kill every pod's shim: set KillMode=process", n.containerd.Unit, mode)
	}
	return err
}

// restart returns when CRI serves the handlers of a plan whose files have been written.
func (n *node) restart(ctx context.Context, p plan) error {
	ctx, cancel := context.WithTimeout(ctx, n.RestartTimeout)
	defer cancel()
	var err error
	if n.RestartCommand != "" {
		_, err = run(ctx, "sh", "-c", n.RestartCommand)
	} else if _, err = run(ctx, "systemctl", "reset-failed", n.containerd.Unit); err == nil { // A crash loop may have used up the unit's starts.
		_, err = run(ctx, "systemctl", "restart", n.containerd.Unit)
	}
	if err != nil {
		return err
	}
	return poll(ctx, func() (done bool, _ error) {
		served, err := n.served(ctx)
		if err != nil || sameForShim(served, p.handlers) {
			return err == nil, err
		}
		if differing, _ := changes(p.files); len(differing) > 0 {
			return true, rewrittenError{path: differing[0].to.path}
		}
		return false, errors.New("CRI does not serve the handlers of the new configuration")
	})
}

// poll calls try until it is done, and returns its last error.
func poll(ctx context.Context, try func() (done bool, _ error)) error {
	for {
		done, err := try()
		if done {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("the time is up: %w", err)
		case <-time.After(pollInterval):
		}
	}
}

var microK8sRevision = regexp.MustCompile(`^(/var/snap/[^/]+/)x?\d+/`)

// A rewrittenError says that no edit of a file outlasts a start of containerd.
type rewrittenError struct {
	path string
	// template is its source, if that is known.
	template string
}

func (e rewrittenError) Error() string {
	source := "the file that it is made from"
	if e.template != "" {
		source = e.template
	}
	return fmt.Sprintf("%s is written anew at each start of containerd: give %s as --config-template, which is the chart's containerd.configTemplate", e.path, source)
}
