package main

import (
	"context"
	"errors"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/internal/installer"
	"github.com/sandboxshim/sandboxshim/internal/rollout"
)

// A loneMember always has its turn.
type loneMember struct{ *rollout.Member }

func (loneMember) Install(_ context.Context, work rollout.Work) error { return work(true) }
func (loneMember) KeepUntainted(ctx context.Context)                  { <-ctx.Done() }

// A program dies a number of times, and then runs until it is stopped.
type program struct {
	deaths  int32
	starts  atomic.Int32
	running atomic.Bool
}

func (p *program) run(ctx context.Context) (exitCode int) {
	if p.starts.Add(1) <= p.deaths {
		return 1
	}
	p.running.Store(true)
	defer p.running.Store(false)
	<-ctx.Done()
	return 0
}

func TestTheFeedAndTheMetricsGoOnWhateverFails(t *testing.T) {
	for name, c := range map[string]struct {
		// results are those of the tries to install, all of which must be made.
		results                   []error
		metricsDeaths, feedDeaths int32
	}{
		"the install":          {results: []error{errors.New("refused"), rollout.ErrUnfit, nil}},
		"containerd's restart": {results: []error{errors.New("refused"), installer.ErrRestartFailed}},
		"the metrics":          {results: []error{nil}, metricsDeaths: 3},
		"the feed":             {results: []error{nil}, feedDeaths: 3},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var tries atomic.Int32
				last := len(c.results) - 1
				metrics, feed := &program{deaths: c.metricsDeaths}, &program{deaths: c.feedDeaths}
				p := pod{
					member: loneMember{}, measure: metrics.run, feed: feed.run, doneFile: filepath.Join(t.TempDir(), "done"),
					work: func(bool) error { return c.results[min(int(tries.Add(1))-1, last)] },
				}
				ctx, terminate := context.WithCancel(t.Context())
				ended := make(chan error, 1)
				go func() { ended <- p.run(ctx) }()
				time.Sleep(time.Hour)

				assert.Empty(t, ended)
				assert.True(t, feed.running.Load(), "the feed runs")
				assert.True(t, metrics.running.Load(), "the metrics run")
				assert.Equal(t, c.feedDeaths+1, feed.starts.Load())
				assert.EqualValues(t, len(c.results), tries.Load())
				if c.results[last] == nil {
					assert.FileExists(t, p.doneFile)
				} else {
					assert.NoFileExists(t, p.doneFile)
				}

				terminate()
				assert.ErrorIs(t, <-ended, c.results[last])
				assert.False(t, feed.running.Load(), "the feed has had time to remove its socket")
			})
		})
	}
}
