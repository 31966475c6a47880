package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// recoverUnit runs sandboxctl recover.
const recoverUnit = "sandbox-recover.service"

// checkRecovery asks systemd whether recover runs before the unit that containerd is in.
func (c *checkup) checkRecovery(ctx context.Context, d daemonView) {
	const subject, loss = "recover", "after a reboot, clients will not get the exits that the ledger has"
	if d.cgroups == "" {
		return // containerd could not be looked at, which has been said.
	}
	unit := unitOf(d.cgroups)
	if !exists(systemdRunDir) || unit == "" {
		c.ok(subject, "not checked, since containerd is not a system service of systemd; see that 'sandboxctl recover' runs before it starts")
		return
	}
	shown, err := daemonView{env: os.Environ()}.run(ctx, "systemctl", "show", "--property=LoadState,Result,WantedBy,Before", recoverUnit)
	if err != nil {
		c.warning(subject, err, "check by hand that "+recoverUnit+" runs before "+unit)
	} else if problem, remedy := judgeRecoverUnit(shown, unit); problem != "" {
		c.warning(subject, problem+"; "+loss, remedy)
	} else {
		c.ok(subject, "%s runs before %s", recoverUnit, unit)
	}
}

// judgeRecoverUnit reads what systemctl shows of recoverUnit.
func judgeRecoverUnit(shown, containerdUnit string) (problem, remedy string) {
	properties := map[string][]string{}
	for line := range strings.Lines(shown) {
		name, value, _ := strings.Cut(line, "=")
		properties[name] = strings.Fields(value)
	}
	has := func(name, value string) bool { return slices.Contains(properties[name], value) }
	switch {
	case has("LoadState", "masked"):
		return recoverUnit + " is turned off", "unless that is meant, run 'systemctl unmask " + recoverUnit + "'"
	case !has("LoadState", "loaded"):
		return "systemd has no usable " + recoverUnit, "install the package or run 'make install', then run 'systemctl daemon-reload'"
	case !has("WantedBy", containerdUnit) || !has("Before", containerdUnit):
		return fmt.Sprintf("%s does not run before %s", recoverUnit, containerdUnit),
			fmt.Sprintf("run 'systemctl daemon-reload'; if that does not help, give %s a drop-in with Wants= and After=%s", containerdUnit, recoverUnit)
	case !has("Result", "success"):
		return recoverUnit + " failed when it last ran", "read 'journalctl --unit " + recoverUnit + "'"
	}
	return "", ""
}

// unitOf returns the system service in the content of a /proc/PID/cgroup, if there is one.
func unitOf(cgroups string) string {
	for line := range strings.Lines(cgroups) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && fields[1] != "name=systemd" {
			continue
		}
		for name := range strings.SplitSeq(fields[2], "/") {
			if filepath.Ext(name) == ".service" && !strings.HasPrefix(name, "user@") {
				return name
			} else if name != "" && filepath.Ext(name) != ".slice" {
				break
			}
		}
	}
	return ""
}
