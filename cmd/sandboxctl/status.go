package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:   "status",
		Usage:  "show the server, its keepers and tasks in all namespaces, and the ledger's size",
		Flags:  []cli.Flag{jsonFlag("print one JSON object")},
		Action: showStatus,
	}
}

// nodeStatus is promised to scripts: fields may be added, but never changed.
type nodeStatus struct {
	// Server is the newest. There are others if containerd has changed mount namespaces.
	Server            *control.Server  `json:"server"`
	OtherServers      []control.Server `json:"other_servers"`
	Keepers           []keeperStatus   `json:"keepers"`
	Tasks             int              `json:"tasks"`
	UndeliveredEvents int              `json:"undelivered_events"`
	SpooledBytes      int64            `json:"spooled_bytes"`
	Ledger            *ledgerStatus    `json:"ledger"`
}

type keeperStatus struct {
	control.Keeper
	// Problem says why no server describes the keeper. It is empty if one does.
	Problem string `json:"problem"`
}

type ledgerStatus struct {
	Dirs     []string `json:"dirs"`
	Runs     int      `json:"runs"`
	Bytes    int64    `json:"bytes"`
	SetAside int      `json:"set_aside"`
}

func showStatus(ctx context.Context, cmd *cli.Command) error {
	if err := atMostArguments(cmd, 0); err != nil {
		return err
	}
	if err := lookBehindProxy(ctx, cmd); err != nil {
		warn(cmd, err)
	}
	// One server that hangs does not hide another.
	servers, unanswered := askServers(ctx, cmd)
	census := newCensus(address(cmd), servers)
	if unanswered != nil && len(servers) == 0 && len(census.unservedKeepers()) == 0 {
		return unanswered
	}
	status := summarize(servers)
	var runs []ledgerfile.Record
	var err error
	if status.Ledger, err = measureLedger(ctx, cmd, servers); err != nil {
		warn(cmd, fmt.Errorf("the ledger's size is unknown: %w", err))
	} else if runs, err = census.unservedRuns(status.Ledger.Dirs); err != nil {
		warn(cmd, err)
	}
	if unserved := census.describeUnserved(runs); len(unserved) > 0 {
		status.add(unserved...)
		source := "their tasks are shown as the ledger has them, without pauses, execs or spooled output"
		if err != nil {
			source = "their tasks may be missing, since only the ledger could tell of them"
		}
		warn(cmd, fmt.Sprintf("no server describes %s; %s; run 'sandboxctl doctor'", counted(len(unserved), "keeper"), source))
	}
	if cmd.Bool("json") {
		return errors.Join(safetext.WriteJSON(cmd.Root().Writer, status), unanswered)
	}
	return errors.Join(status.write(cmd.Root().Writer), unanswered)
}

func askServers(ctx context.Context, cmd *cli.Command) ([]control.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, discovery.AnswerTimeout)
	defer cancel()
	return control.Statuses(ctx, address(cmd))
}

func summarize(servers []control.Status) nodeStatus {
	status := nodeStatus{OtherServers: []control.Server{}, Keepers: []keeperStatus{}}
	for i, s := range servers {
		if i == 0 {
			status.Server = &s.Server
		} else {
			status.OtherServers = append(status.OtherServers, s.Server)
		}
		status.UndeliveredEvents += s.UndeliveredEvents
		for _, k := range s.Keepers {
			status.add(keeperStatus{Keeper: k})
		}
	}
	return status
}

func (s *nodeStatus) add(keepers ...keeperStatus) {
	for _, k := range keepers {
		k.Tasks = append([]control.Task{}, k.Tasks...)
		s.Keepers = append(s.Keepers, k)
		s.Tasks += len(k.Tasks)
		s.SpooledBytes += k.SpooledBytes
	}
}

func measureLedger(ctx context.Context, cmd *cli.Command, servers []control.Status) (*ledgerStatus, error) {
	var history *ledger.Ledger
	root, err := findRoot(ctx, cmd)
	if err == nil {
		history, err = ledger.OpenRoot(root)
	} else if len(servers) > 0 && len(servers[0].Ledgers) > 0 {
		// With containerd down, the server knows where it writes.
		history, err = ledger.Open(servers[0].Ledgers[0])
	}
	if err != nil {
		return nil, err
	}
	usage, err := history.Usage()
	if err != nil {
		return nil, err
	}
	return &ledgerStatus{Dirs: append([]string{}, usage.Dirs...), Runs: usage.Runs, Bytes: usage.Bytes, SetAside: usage.SetAside}, nil
}

func (s *nodeStatus) write(w io.Writer) error {
	t := newTable(w)
	switch {
	case s.Server == nil && len(s.Keepers) == 0:
		t.row("Server:", "not running (it starts with the first task)")
	case s.Server == nil:
		t.row("Server:", "none answers")
	default:
		for _, server := range append([]control.Server{*s.Server}, s.OtherServers...) {
			t.row("Server:", fmt.Sprintf("pid %d, version %s, since %s, %s",
				server.Pid, server.Version, server.StartedAt.Local().Format(time.RFC3339), server.Executable))
		}
	}
	t.row("Keepers:", len(s.Keepers))
	t.row("Tasks:", s.Tasks)
	t.row("Undelivered events:", s.UndeliveredEvents)
	t.row("Spooled output:", units.BytesSize(float64(s.SpooledBytes)))
	t.row("Ledger:", s.Ledger.summary())
	named := slices.ContainsFunc(s.Keepers, func(k keeperStatus) bool {
		return slices.ContainsFunc(k.Tasks, func(task control.Task) bool { return containerName(task.Identity) != "" })
	})
	if len(s.Keepers) > 0 {
		t.row()
		header := []any{"KEEPER", "VERSION", "SPOOLED", "NAMESPACE", "TASK", "PID", "STATUS", "EXECS"}
		if named {
			header = append(header, "NAME")
		}
		t.row(header...)
	}
	for _, k := range s.Keepers {
		k.writeRows(t, named)
	}
	return t.flush()
}

func (k keeperStatus) writeRows(t *table, named bool) {
	// A keeper that no server describes has a dash for what only a server knows.
	served := func(cell any) any {
		if k.Problem != "" {
			return "-"
		}
		return cell
	}
	row := func(name string, task ...any) {
		cells := append([]any{k.Pid, served(k.Version), served(units.BytesSize(float64(k.SpooledBytes))), k.Namespace}, task...)
		if named {
			cells = append(cells, cmp.Or(name, "-"))
		}
		if k.Problem != "" {
			cells = append(cells, "("+k.Problem+")")
		}
		t.row(cells...)
	}
	if len(k.Tasks) == 0 {
		row("", "-", "-", "-", "-")
	}
	for _, task := range k.Tasks {
		row(containerName(task.Identity), task.ID, task.Pid, task.Status, served(task.Execs))
	}
}

func (l *ledgerStatus) summary() string {
	switch {
	case l == nil:
		return "unknown"
	case len(l.Dirs) == 0:
		return "empty"
	}
	text := fmt.Sprintf("%s, %s, in %s", counted(l.Runs, "run"), units.BytesSize(float64(l.Bytes)), strings.Join(l.Dirs, " and "))
	if l.SetAside > 0 {
		text += fmt.Sprintf("; %s set aside", counted(l.SetAside, "damaged record"))
	}
	return text
}

func upgradeCommand() *cli.Command {
	return &cli.Command{
		Name:        "upgrade",
		Usage:       "hand running containers over to the installed binaries",
		Description: "A new binary that does not come up is refused, and the old server goes on serving.",
		Action:      upgrade,
	}
}

func upgrade(ctx context.Context, cmd *cli.Command) error {
	if err := atMostArguments(cmd, 0); err != nil {
		return err
	}
	if err := lookBehindProxy(ctx, cmd); err != nil {
		return err
	}
	handovers, err := control.Upgrade(ctx, address(cmd))
	t := newTable(cmd.Root().Writer)
	if len(handovers) == 0 && err == nil {
		t.row(fmt.Sprintf("No server is running for %s. The next task starts the installed one.", address(cmd)))
	}
	for _, h := range handovers {
		t.row(fmt.Sprintf("Server %s (pid %d) handed %s over to %s (pid %d).",
			h.Old.Version, h.Old.Pid, counted(h.Keepers, "keeper"), h.New.Version, h.New.Pid))
	}
	if flushErr := t.flush(); err == nil {
		return flushErr
	}
	return err
}
