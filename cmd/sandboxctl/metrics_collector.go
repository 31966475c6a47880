package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/crashlog"
	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledgerscan"
	"github.com/sandboxshim/sandboxshim/internal/rendezvous"
	"github.com/sandboxshim/sandboxshim/ledger"
)

type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func counter(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("sandbox_shim_"+name, help, labels, nil), prometheus.CounterValue}
}

func gauge(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("sandbox_shim_"+name, help, labels, nil), prometheus.GaugeValue}
}

// docs/metrics.md describes these. Their names and labels are promised to dashboards.
var (
	exitsTotal       = counter("exits_total", "Runs that have ended, by reason.", "reason")
	outageExitsTotal = counter("exits_during_outage_total", "Runs that ended while containerd was down.")
	lostKeepersTotal = counter("lost_keepers_total", "Keepers that died under a running container.")
	restartsTotal    = counter("server_restarts_total", "Servers that replaced another, after a crash or in an upgrade.")

	serversByVersion = gauge("servers", "Servers that answer, by version.", "version")
	keepersByVersion = gauge("keepers", "Keepers that a server describes, by version.", "version")
	unservedKeepers  = gauge("unserved_keepers", "Keepers that run, but that no server describes.")
	tasksByStatus    = gauge("tasks", "Tasks that a server describes, by status.", "status")
	spooledBytes     = gauge("spooled_bytes", "Output that waits for a reader.")
	undelivered      = gauge("undelivered_events", "Events that wait for containerd.")
	undeliveredAge   = gauge("oldest_undelivered_event_age_seconds", "How long the oldest of those has waited, or 0.")

	ledgerRuns   = gauge("ledger_runs", "Records in the ledger.")
	ledgerBytes  = gauge("ledger_bytes", "Disk space that the ledger's records take.")
	ledgerFaults = gauge("ledger_faults", "Records that are unreadable or set aside, and exits that are not yet written.", "kind")

	sourceUp = gauge("source_up", "Whether this scrape could read the source.", "source")
)

// A collector measures the node at each scrape. It counts nothing itself, so its own restart changes no counter.
type collector struct {
	ctx context.Context
	cmd *cli.Command

	mu sync.Mutex
	// scanner is nil until containerd's root is known. It then serves through outages.
	scanner *ledgerscan.Scanner
	dir     ledgerfile.Dir
	// problem is that of the last scrape. It is printed only when it changes.
	problem string
}

func newCollector(ctx context.Context, cmd *cli.Command) *collector {
	return &collector{ctx: ctx, cmd: cmd}
}

// Describe describes nothing, since which metrics there are depends on what can be read.
func (*collector) Describe(chan<- *prometheus.Desc) {}

// A scrape takes the samples of one collection.
type scrape chan<- prometheus.Metric

func (s scrape) set(m metric, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(m.desc, m.kind, value, labels...)
}

func (s scrape) setEach(m metric, values map[string]int) {
	for label, value := range values {
		s.set(m, float64(value), printable(label))
	}
}

// Collect leaves out what it cannot read. A zero would pass for the reset of a counter.
func (c *collector) Collect(samples chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var serverErr error
	var asking sync.WaitGroup
	asking.Go(func() { serverErr = c.collectServers(samples) })
	ledgerErr := c.collectLedger(samples)
	asking.Wait()

	up := map[string]int{"server": 1, "ledger": 1}
	for source, err := range map[string]error{"server": serverErr, "ledger": ledgerErr} {
		if err != nil {
			up[source] = 0
		}
	}
	scrape(samples).setEach(sourceUp, up)
	if err := errors.Join(serverErr, ledgerErr); err == nil {
		c.problem = ""
	} else if err.Error() != c.problem {
		c.problem = err.Error()
		warn(c.cmd, err)
	}
}

func (c *collector) collectServers(s scrape) error {
	dirs, err := rendezvous.All(address(c.cmd))
	if err != nil {
		return err
	}
	restarts := 0
	for _, dir := range dirs {
		restarts += crashlog.Restarts(dir.Crashes())
	}
	s.set(restartsTotal, float64(restarts))

	statuses, err := askServers(c.ctx, c.cmd)
	s.set(unservedKeepers, float64(len(newCensus(address(c.cmd), statuses).unservedKeepers())))
	if err != nil && len(statuses) == 0 {
		return err
	}
	servers, keepers := map[string]int{}, map[string]int{}
	tasks := map[string]int{"created": 0, "running": 0, "paused": 0, "stopped": 0}
	var waited time.Duration
	unrecorded := 0
	for _, status := range statuses {
		servers[status.Server.Version]++
		if !status.OldestEvent.IsZero() {
			waited = max(waited, time.Since(status.OldestEvent))
		}
		for _, keeper := range status.Keepers {
			keepers[keeper.Version]++
			for _, task := range keeper.Tasks {
				if tasks[task.Status]++; task.Unrecorded {
					unrecorded++
				}
			}
		}
	}
	node := summarize(statuses)
	s.setEach(serversByVersion, servers)
	s.setEach(keepersByVersion, keepers)
	s.setEach(tasksByStatus, tasks)
	s.set(spooledBytes, float64(node.SpooledBytes))
	s.set(undelivered, float64(node.UndeliveredEvents))
	s.set(undeliveredAge, waited.Seconds())
	s.set(ledgerFaults, float64(unrecorded), "unwritten")
	return err
}

func (c *collector) collectLedger(s scrape) error {
	if err := c.findLedger(); err != nil {
		return err
	}
	size, totals, err := c.scanner.Measure()
	if err != nil {
		return err
	}
	places, err := c.dir.Places()
	setAside := 0
	for _, dir := range places {
		names, listErr := ledgerfile.Entries(dir.Damaged())
		setAside, err = setAside+len(names), errors.Join(err, listErr)
	}
	for reason := ledgerfile.Completed; reason < ledgerfile.ReasonCount; reason++ {
		s.set(exitsTotal, float64(totals.ByReason[reason]), reason.String())
	}
	s.set(outageExitsTotal, float64(totals.DuringOutage))
	s.set(lostKeepersTotal, float64(totals.LostKeepers))
	s.set(ledgerRuns, float64(size.Records))
	s.set(ledgerBytes, float64(size.Bytes))
	s.setEach(ledgerFaults, map[string]int{"unreadable": size.Unreadable, "set_aside": setAside})
	return err
}

// findLedger does not guess the root while containerd is down, as other commands
// do. The counters of the wrong ledger would be taken for a reset.
func (c *collector) findLedger() (err error) {
	if c.scanner != nil {
		return nil
	}
	root := c.cmd.String("root")
	if root == "" {
		if root, err = askRoot(c.ctx, address(c.cmd)); errors.Is(err, fs.ErrPermission) {
			return err
		} else if err != nil {
			return fmt.Errorf("%w; give its root directory with --root", err)
		}
	}
	if _, err := ledger.OpenRoot(root); err != nil {
		return err
	}
	scanner, err := ledgerscan.New(ledgerfile.DefaultDir(root), "", func(string, error) {})
	if err == nil {
		c.dir, c.scanner = ledgerfile.DefaultDir(root), scanner
	}
	return err
}
