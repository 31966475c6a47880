package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
)

// The namespaces in which the CRI plugin and dockerd keep their containers.
const (
	criNamespace    = "k8s.io"
	dockerNamespace = "moby"
)

// usualNamespaces are searched, in this order, if nothing names a namespace.
var usualNamespaces = []string{namespaces.Default, dockerNamespace, criNamespace}

// cutScheme splits the form of ID that kubectl prints into the ID and the namespace that it implies.
func cutScheme(reference string) (id, implied string) {
	for scheme, namespace := range map[string]string{"containerd://": criNamespace, "docker://": dockerNamespace} {
		if id, ok := strings.CutPrefix(reference, scheme); ok {
			return id, namespace
		}
	}
	return reference, ""
}

// namespacesToSearch takes the environment only as a default, which an implied namespace overrides.
func namespacesToSearch(cmd *cli.Command, implied string) []string {
	named := cmd.IsSet("namespace") && cmd.String("namespace") != ""
	switch {
	case implied != "" && (!named || cmd.String("namespace") == os.Getenv(namespaces.NamespaceEnvVar)):
		return []string{implied}
	case named:
		return []string{cmd.String("namespace")}
	default:
		return usualNamespaces
	}
}

// A selection is what the command line of exits asks for. It picks the same runs whatever form they are printed in.
type selection struct {
	// namespaces is nil for all.
	namespaces []string
	filter     ledgerscan.Filter
	// reference is the argument, without a scheme.
	reference                        string
	podNamespace, podName, container string
	hidePause                        bool
}

func parseSelection(cmd *cli.Command, now time.Time) (s selection, err error) {
	var implied string
	if s.reference, implied = cutScheme(cmd.Args().First()); cmd.Args().Present() && s.reference == "" {
		return s, errors.New("the ID is empty")
	}
	if cmd.IsSet("pod") {
		switch parts := strings.Split(cmd.String("pod"), "/"); {
		case len(parts) > 3 || parts[0] == "":
			return s, fmt.Errorf("--pod %q: want NAME, NAMESPACE/, NAMESPACE/NAME or NAMESPACE/NAME/CONTAINER", cmd.String("pod"))
		case len(parts) == 1:
			s.podName = parts[0]
		default:
			s.podNamespace, s.podName, s.container = parts[0], parts[1], strings.Join(parts[2:], "")
		}
		implied = criNamespace
	}
	if !cmd.Bool("all-namespaces") {
		s.namespaces = namespacesToSearch(cmd, implied)
	}
	for _, name := range s.namespaces {
		if err := ledgerfile.ValidateNamespace(name); err != nil {
			return s, err
		}
	}

	for flag, bound := range map[string]*time.Time{"since": &s.filter.Since, "until": &s.filter.Until} {
		if cmd.IsSet(flag) {
			if *bound, err = parseTime(cmd.String(flag), now); err != nil {
				return s, fmt.Errorf("--%s %q: %w", flag, cmd.String(flag), err)
			}
		}
	}
	if _, isClock := parseClock(cmd.String("until"), now); isClock && s.filter.Until.Before(s.filter.Since) {
		s.filter.Until = s.filter.Until.AddDate(0, 0, 1) // The range has not ended yet.
	}
	if !s.filter.Until.IsZero() && s.filter.Until.Before(s.filter.Since) {
		return s, errors.New("--until is before --since")
	}
	if cmd.Int("tail") < 0 {
		return s, errors.New("--tail must not be negative")
	}

	s.hidePause = !cmd.Bool("all") && s.reference == ""
	s.filter.Failed, s.filter.Match = cmd.Bool("failed"), s.matchesPod
	return s, nil
}

func (s *selection) hasNamespace(name string) bool {
	return s.namespaces == nil || slices.Contains(s.namespaces, name)
}

// tail returns the runs that --tail leaves of a sorted list.
func tail[Run any](cmd *cli.Command, runs []Run) []Run {
	if cmd.IsSet("tail") {
		return runs[max(len(runs)-cmd.Int("tail"), 0):]
	}
	return runs
}

func (s *selection) matchesPod(r *ledgerfile.Record) bool {
	if s.hidePause && ledgerfile.IsRoutinePause(*r) {
		return false
	}
	return (s.podNamespace == "" || r.PodNamespace == s.podNamespace) && strings.HasPrefix(r.PodName, s.podName) &&
		(s.container == "" || r.ContainerName == s.container)
}
