package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledgerscan"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// The namespaces in which the CRI plugin and dockerd keep their containers.
const (
	criNamespace    = "k8s.io"
	dockerNamespace = "moby"
)

// A selection is what the command line of exits asks for.
type selection struct {
	query  ledger.Query
	filter ledgerscan.Filter
	// reference is the argument, without a scheme.
	reference string
	// mayBeDocker says that nothing has chosen the namespace.
	mayBeDocker           bool
	podNamespace, podName string
	failed, hidePause     bool
}

func parseSelection(cmd *cli.Command, now time.Time) (s selection, err error) {
	s.reference, s.failed = cmd.Args().First(), cmd.Bool("failed")
	implied := ""
	for scheme, namespace := range map[string]string{"containerd://": criNamespace, "docker://": dockerNamespace} {
		if id, ok := strings.CutPrefix(cmd.Args().First(), scheme); ok {
			s.reference, implied = id, namespace
		}
	}
	if cmd.Args().Present() && s.reference == "" {
		return s, errors.New("the ID is empty")
	}
	if cmd.IsSet("pod") {
		parts := strings.Split(cmd.String("pod"), "/")
		if s.podName, implied = parts[len(parts)-1], criNamespace; len(parts) == 2 {
			s.podNamespace = parts[0]
		}
		if len(parts) > 2 || len(parts) == 1 && s.podName == "" || parts[0] == "" {
			return s, fmt.Errorf("--pod %q: want NAME, NAMESPACE/NAME or NAMESPACE/", cmd.String("pod"))
		}
	}
	// The environment gives only a default, which a pod or a scheme overrides.
	chosen := cmd.IsSet("namespace") && cmd.String("namespace") != os.Getenv(namespaces.NamespaceEnvVar)
	switch {
	case cmd.Bool("all-namespaces"):
	case implied != "" && !chosen:
		s.query.Namespace = implied
	default:
		s.query.Namespace, s.mayBeDocker = namespace(cmd), !chosen && namespace(cmd) == namespaces.Default
	}

	for flag, bound := range map[string]*time.Time{"since": &s.filter.Since, "until": &s.filter.Until} {
		if cmd.IsSet(flag) {
			if *bound, err = parseTime(cmd.String(flag), now); err != nil {
				return s, fmt.Errorf("--%s %q: %w", flag, cmd.String(flag), err)
			}
		}
	}
	if !s.filter.Until.IsZero() && s.filter.Until.Before(s.filter.Since) {
		return s, errors.New("--until is before --since")
	}
	if cmd.Int("tail") < 0 {
		return s, errors.New("--tail must not be negative")
	}

	// A script that knows only the first flags must get the runs that it always got.
	forPerson := isTerminal(cmd.Root().Writer) && !cmd.Bool("json")
	s.query.StartFailures = forPerson || implied != "" ||
		slices.ContainsFunc([]string{"all", "until", "tail", "follow", "summary", "quiet", "format", "no-trunc"}, cmd.IsSet)
	s.hidePause = (forPerson || cmd.IsSet("pod") || cmd.Bool("summary")) && !cmd.Bool("all") && s.reference == ""
	return s, nil
}

func (s *selection) matches(r *ledgerfile.Record) bool {
	switch {
	case s.query.ID != "" && r.ID != s.query.ID, s.query.Name != "" && r.Name != ledgerfile.ClipName(s.query.Name):
		return false
	case s.podNamespace != "" && r.PodNamespace != s.podNamespace, !strings.HasPrefix(r.PodName, s.podName):
		return false
	case r.Source == ledger.SourceStartFailed:
		return s.query.StartFailures
	case r.Source != ledger.SourceWait:
		return true
	case s.hidePause && r.Pause && !lostItsPod(r):
		return false
	default:
		return !s.failed || *r.ExitCode != 0
	}
}

// lostItsPod reports whether a pause container ended in a way that nobody asked for.
func lostItsPod(r *ledgerfile.Record) bool {
	return slices.Contains([]ledgerfile.Reason{ledgerfile.OutOfMemory, ledgerfile.KilledFromOutside, ledgerfile.StartFailed}, r.Reason())
}

var leadingDays = regexp.MustCompile(`^(\d{1,5})d(\d.*)?$`)

// parseTime takes a time ago, RFC 3339, or a local date with or without a time.
func parseTime(text string, now time.Time) (time.Time, error) {
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", time.DateTime, "2006-01-02T15:04", "2006-01-02 15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, text, time.Local); err == nil {
			return t, nil
		}
	}
	if parts := leadingDays.FindStringSubmatch(text); parts != nil {
		// Go has no unit for days, but adds up repeated units.
		days, _ := strconv.Atoi(parts[1])
		text = fmt.Sprintf("%dh%s", 24*days, parts[2])
	}
	ago, err := time.ParseDuration(text)
	if err != nil {
		return time.Time{}, errors.New("want a duration such as 90m or 1d, or a time such as 2026-03-01T12:00:00Z")
	} else if ago <= 0 {
		return time.Time{}, errors.New("the duration must be positive")
	}
	return now.Add(-ago), nil
}
