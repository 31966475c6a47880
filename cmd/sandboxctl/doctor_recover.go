package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// recoverLead is how far from containerd's start a run of recover may be, and still belong to that
// start. It can also be later, since a wrapper that runs recover goes on to become containerd.
const recoverLead = 30 * time.Second

// checkRecovery goes by what systemd will do at containerd's next start, and by what happened at its last.
func (c *checkup) checkRecovery(ctx context.Context, d daemonView, socket string) {
	const subject, loss = "recover", "; after a reboot, clients will not get the exits that the ledger has"
	if d.Executable == "" {
		return // containerd could not be looked at, which has been said.
	}
	note, ran := d.followedRecover(socket)
	unit := recoverUnit{name: "sandbox-recover.service", daemon: d.Unit}
	if d.Unit == "docker.service" {
		unit.name = "sandbox-recover-docker.service"
	}
	problem, remedy := "'sandboxctl recover' did not run when containerd last started", "run '"+d.recoverCommandLine(socket)+"' right before each start"
	if d.Unit != "" {
		shown, err := runProgram(ctx, os.Environ(), "systemctl", "show", "--property=LoadState,Result,WantedBy,Before,ExecStart", unit.name)
		if err != nil {
			c.warning(subject, err, "check by hand that "+unit.name+" runs before "+d.Unit)
			return
		}
		unit.read(shown)
		if problem, remedy = unit.judge(); problem == "" && !ran && !unit.serves(socket, d.root) {
			problem, remedy = unit.name+" recovers another containerd", "give it a drop-in with an empty ExecStart=, and then ExecStart="+d.recoverCommandLine(socket)
		}
	}
	switch {
	case problem == "":
		c.ok(subject, "%s runs before %s", unit.name, d.Unit)
	case !ran || unit.isWanted() || unit.has("LoadState", "masked"):
		c.warning(subject, problem+loss, remedy)
	case note.Failure != "":
		c.warning(subject, "it failed when containerd last started: "+note.Failure, "read what it printed then, and look for missing exits with 'sandboxctl exits'")
	default:
		c.ok(subject, "it ran when containerd last started")
	}
}

func (d daemonView) recoverCommandLine(socket string) string {
	return fmt.Sprintf("sandboxctl --address %s --root %s recover", socket, d.root)
}

// followedRecover reports whether recover ran for this containerd as it started.
func (d daemonView) followedRecover(socket string) (note recoverNote, ran bool) {
	content, _ := os.ReadFile(recoverNotePath(socket))
	boot, _ := ledgerfile.BootID()
	err := json.Unmarshal(content, &note)
	return note, err == nil && note.BootID == boot && discovery.SameFile(note.Root, d.root) && note.At.Sub(d.Started).Abs() < recoverLead
}

// A recoverUnit is a service of systemd that should run sandboxctl recover before a daemon's.
type recoverUnit struct {
	name, daemon string
	properties   map[string][]string
}

// read takes what systemctl shows of the unit.
func (u *recoverUnit) read(shown string) {
	u.properties = map[string][]string{}
	for line := range strings.Lines(shown) {
		name, value, _ := strings.Cut(line, "=")
		u.properties[name] = strings.Fields(value)
	}
}

func (u recoverUnit) has(name, value string) bool { return slices.Contains(u.properties[name], value) }

func (u recoverUnit) isWanted() bool { return u.has("WantedBy", u.daemon) }

func (u recoverUnit) judge() (problem, remedy string) {
	switch {
	case u.has("LoadState", "masked"):
		return u.name + " is turned off", "unless that is meant, run 'systemctl unmask " + u.name + "'"
	case !u.has("LoadState", "loaded"):
		return "systemd has no usable " + u.name, "install the package or run 'make install', then run 'systemctl daemon-reload'"
	case !u.isWanted() || !u.has("Before", u.daemon):
		return fmt.Sprintf("%s does not run before %s", u.name, u.daemon),
			fmt.Sprintf("run 'systemctl daemon-reload'; if that does not help, give %s a drop-in with Wants= and After=%s", u.daemon, u.name)
	case !u.has("Result", "success"):
		return u.name + " failed when it last ran", "read 'journalctl --unit " + u.name + "'"
	}
	return "", ""
}

// serves reports whether the unit's command is for the containerd with this socket and root.
func (u recoverUnit) serves(socket, root string) bool {
	args := u.properties["ExecStart"]
	at, err := recoverTarget{
		address: discovery.FlagValue(args, "--address", "-a"), root: discovery.FlagValue(args, "--root"),
		config: discovery.FlagValue(args, "--config"), docker: slices.Contains(args, "--docker"),
	}.places()
	return err == nil && discovery.SameFile(at.Address, socket) && discovery.SameFile(at.Root, root)
}
