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

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
	"github.com/sandboxshim/sandboxshim/internal/server/crashlog"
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
	failuresTotal    = counter("failures_total", "Runs that have failed, by reason.", "reason")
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
	ledgerFaults = gauge("ledger_faults", "Records that are unreadable or set aside, and runs or exits that are not yet written.", "kind")

	handlerMissing = gauge("handler_missing", "Whether CRI runs without the handler that the installer added or that pods name.")

	sourceUp = gauge("source_up", "Whether this scrape could read the source.", "source")
)

// A collector measures the node at each scrape. It counts nothing itself, so its own restart changes no counter.
type collector struct {
	ctx context.Context
	cmd *cli.Command

	mu sync.Mutex
	// reader is nil until containerd's root is known. It then serves through outages.
	reader *ledgerscan.Reader
	dir    ledgerfile.Dir
	root   string
	// problem is that of the last scrape. It is printed only when it changes.
	problem string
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
		s.set(m, float64(value), safetext.Printable(label))
	}
}

// Collect leaves out what it cannot read. A zero would pass for the reset of a counter.
func (c *collector) Collect(samples chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var serverErr error
	var asking sync.WaitGroup
	asking.Go(func() { serverErr = errors.Join(c.collectServers(samples), c.collectRefusals(samples)) })
	ledgerErr := c.collectLedger(samples)
	c.collectHandler(samples)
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
		unrecorded += status.UnwrittenRuns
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
	size, totals, err := c.reader.Measure()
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
		if reason != ledgerfile.Restarted { // Those runs have been counted as stopped or killed.
			s.set(exitsTotal, float64(totals.ByReason[reason]), reason.String())
		}
		if reason.IsFailure() {
			s.set(failuresTotal, float64(totals.ByReason[reason]), reason.String())
		}
	}
	s.set(outageExitsTotal, float64(totals.DuringOutage))
	s.set(lostKeepersTotal, float64(totals.LostKeepers))
	s.set(ledgerRuns, float64(size.Records))
	s.set(ledgerBytes, float64(size.Bytes))
	s.setEach(ledgerFaults, map[string]int{"unreadable": size.Unreadable, "set_aside": setAside})
	return err
}

// collectHandler gives up well within a scrape's time, since the other metrics matter most while containerd hangs.
func (c *collector) collectHandler(s scrape) {
	ctx, cancel := context.WithTimeout(c.ctx, discovery.AnswerTimeout/5)
	defer cancel()
	installed, _ := discovery.ReadInstallation(c.root) // The pods tell without it.
	var lost string
	running, err := discovery.Connect(ctx, address(c.cmd))
	if err == nil {
		defer running.Close()
		lost, err = running.LostHandler(ctx, installed)
	}
	if lost != "" {
		s.set(handlerMissing, 1)
	} else if err == nil || installed == nil { // A containerd without CRI needs no handler.
		s.set(handlerMissing, 0)
	}
}

// findLedger does not guess the root while containerd is down, as other commands
// do. The counters of the wrong ledger would be taken for a reset.
func (c *collector) findLedger() (err error) {
	if c.reader != nil {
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
	c.root = root
	if c.dir, err = ledgerfile.Under(root); err != nil {
		return err
	}
	c.reader, err = ledgerscan.New(c.dir, ledgerscan.Query{}, func(ledgerfile.Key, string, error) {})
	return err
}
