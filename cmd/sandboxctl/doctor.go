package main

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
	"github.com/sandboxshim/sandboxshim/internal/settings"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:        "doctor",
		Usage:       "check the installation, and give a remedy for each fault",
		Description: "It changes nothing. It fails if it finds a fault; warnings do not count.",
		Flags: []cli.Flag{
			jsonFlag("print one JSON object"),
			&cli.BoolFlag{Name: "no-records", Usage: "do not read the ledger's records, whose damage keeps no task from running"},
			&cli.StringFlag{Name: "settings", Usage: "check `FILE` in place of the node's settings file", TakesFile: true},
		},
		Action: runDoctor,
	}
}

// A checkup prints its findings as it makes them.
type checkup struct {
	out      io.Writer
	faults   int
	findings []finding
	// noRecords leaves out the reading of the ledger's records.
	noRecords bool
}

// doctorReport is promised to scripts: fields may be added, but never changed.
type doctorReport struct {
	OK       bool      `json:"ok"`
	Faults   int       `json:"faults"`
	Findings []finding `json:"findings"`
}

type finding struct {
	Verdict string `json:"verdict"`
	Subject string `json:"subject"`
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
}

func (c *checkup) ok(subject, format string, args ...any) {
	c.note("ok", finding{"ok", subject, fmt.Sprintf(format, args...), ""})
}

func (c *checkup) warning(subject string, problem any, remedy string) {
	c.note("warn", finding{"warning", subject, fmt.Sprint(problem), remedy})
}

func (c *checkup) fault(subject string, problem any, remedy string) {
	c.faults++
	c.note("FAULT", finding{"fault", subject, fmt.Sprint(problem), remedy})
}

func (c *checkup) note(label string, f finding) {
	c.findings = append(c.findings, f)
	c.line(label, f.Subject, f.Message)
	if f.Remedy != "" {
		c.line("", "", "remedy: "+f.Remedy)
	}
}

func (c *checkup) line(verdict, subject, text string) {
	fmt.Fprintf(c.out, "%-5s  %-10s  %s\n", verdict, subject, safetext.Printable(text))
}

func runDoctor(ctx context.Context, cmd *cli.Command) error {
	if err := atMostArguments(cmd, 0); err != nil {
		return err
	}
	c := &checkup{out: cmd.Root().Writer, noRecords: cmd.Bool("no-records")}
	if cmd.Bool("json") {
		c.out = io.Discard
	}
	d := c.checkContainerd(ctx, address(cmd))
	if !d.untrusted {
		d.handlers = c.checkConfiguration(d)
		node := c.checkSettings(cmp.Or(cmd.String("settings"), d.Env.Get(settings.EnvPath)))
		c.checkShim(ctx, d)
		c.checkServers(ctx, address(cmd))
		for _, name := range ociRuntimes(node, d.handlers) {
			c.checkRuntime(ctx, d, name)
		}
		c.checkLedger(cmp.Or(cmd.String("root"), d.root), node.LedgerDir)
		c.checkRecovery(ctx, d, address(cmd))
		c.checkDocker(ctx, d, address(cmd), c.checkStockName(ctx, d, address(cmd)))
	}
	c.checkKernel(kernelRelease())
	c.checkCgroups(cgroupMount)
	if cmd.Bool("json") {
		if err := safetext.WriteJSON(cmd.Root().Writer, doctorReport{c.faults == 0, c.faults, c.findings}); err != nil {
			return err
		}
	}
	if c.faults > 0 {
		return fmt.Errorf("found %s", counted(c.faults, "fault"))
	}
	return nil
}

func (c *checkup) checkSettings(path string) settings.Settings {
	node, err := settings.Load(path)
	path = cmp.Or(path, settings.DefaultPath)
	switch {
	case err != nil:
		c.fault("settings", err, "correct the file; until then, running tasks go on and new ones are refused")
	case !exists(path):
		c.ok("settings", "defaults; there is no %s", path)
	case !c.checkRuntimeOptions("settings", path, node.Runtime):
	case forcesSystemd(node.Runtime):
		c.warning("settings", path+" sets systemd_cgroup, with which runc refuses a plain cgroup path such as that of ctr run",
			"remove the key: the shim then uses systemd for each container whose cgroup path asks for it")
	default:
		c.ok("settings", "%s", path)
	}
	return node
}

// checkRuntimeOptions reports whether this machine has what the options ask for.
func (c *checkup) checkRuntimeOptions(subject, origin string, options settings.Runtime) bool {
	before := c.faults
	if options.ShimCgroup != "" && !cgroupExists(options.ShimCgroup) {
		c.fault(subject, fmt.Sprintf("%s sets shim_cgroup to %s, which does not exist, so no pod starts", origin, options.ShimCgroup),
			"create that cgroup at every boot, or remove the key")
	}
	if forcesSystemd(options) && !discovery.SystemdRuns() {
		c.fault(subject, origin+" sets systemd_cgroup, but systemd is not running, so no task starts", "remove the key")
	}
	return c.faults == before
}

func forcesSystemd(options settings.Runtime) bool {
	return options.SystemdCgroup != nil && *options.SystemdCgroup
}
