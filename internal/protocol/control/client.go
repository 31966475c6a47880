package control

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// The commands of a wire.Control message.
const (
	CommandStatus  = "status"
	CommandUpgrade = "upgrade"
	// CommandExpectCreate has no answer.
	CommandExpectCreate = "expect-create"
)

const (
	statusLimit = 5 * time.Second
	// StartLimit is how long a new server has to say that it is ready.
	StartLimit = 10 * time.Second
	// takeOverLimit is how long it then has to take on the keepers.
	takeOverLimit = 30 * time.Second
	// restartWait is how long keepers get to replace a server that has just died.
	restartWait  = time.Second
	pollInterval = 10 * time.Millisecond
)

var errNoServer = errors.New("no server")

// Statuses describes each live server of a containerd, newest first.
func Statuses(ctx context.Context, address string) ([]Status, error) {
	var statuses []Status
	err := eachServer(ctx, address, func(_ rendezvous.Dir, s Status) error {
		statuses = append(statuses, s)
		return nil
	})
	slices.SortStableFunc(statuses, func(a, b Status) int { return cmp.Compare(b.Server.startTicks(), a.Server.startTicks()) })
	return statuses, err
}

// startTicks orders servers, which StartedAt cannot, since the wall clock may have
// been set between their starts. It is 0 for a server that has just ended.
func (s Server) startTicks() uint64 {
	id, _ := proc.Identify(s.Pid)
	return id.StartTicks
}

// Upgrade hands each live server of a containerd over to its installed
// executable, and waits until the new one has the keepers.
func Upgrade(ctx context.Context, address string) ([]Handover, error) {
	var handovers []Handover
	err := eachServer(ctx, address, func(dir rendezvous.Dir, before Status) error {
		handover := Handover{Old: before.Server}
		if err := ask(ctx, dir, CommandUpgrade, StartLimit+statusLimit, &handover.New); err != nil {
			return err
		}
		after, err := awaitTakeOver(ctx, dir, handover.New, before)
		if err == nil {
			handover.New, handover.Keepers = after.Server, len(after.Keepers)
			handovers = append(handovers, handover)
		}
		return err
	})
	return handovers, err
}

// ExpectCreate tells a containerd's server that a Create is on its way. It only saves
// time, so it waits for nothing and reports no error.
func ExpectCreate(address string) {
	dir, err := rendezvous.For(address)
	if err != nil {
		return
	}
	if conn, err := dir.Dial(); err == nil {
		_, _ = conn.Write(wire.Frame{Message: &wire.Control{Command: CommandExpectCreate}}.Append(nil))
		_ = conn.Close()
	}
}

func eachServer(ctx context.Context, address string, visit func(rendezvous.Dir, Status) error) error {
	dirs, err := rendezvous.All(address)
	errs := []error{err}
	for _, dir := range dirs {
		status, err := statusOf(ctx, dir)
		if err == nil {
			err = visit(dir, status)
		}
		if !errors.Is(err, errNoServer) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// statusOf rides out a server's restart.
func statusOf(ctx context.Context, dir rendezvous.Dir) (Status, error) {
	for deadline := time.Now().Add(restartWait); ; time.Sleep(pollInterval) {
		var status Status
		err := ask(ctx, dir, CommandStatus, statusLimit, &status)
		gone := errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || unixsock.IsDead(err)
		if !gone {
			return status, err
		}
		// A server that left in good order has withdrawn its pid.
		if _, err := dir.Pid(); err != nil || time.Now().After(deadline) {
			return status, errNoServer
		}
	}
}

func awaitTakeOver(ctx context.Context, dir rendezvous.Dir, successor Server, before Status) (Status, error) {
	keepers := before.Keepers
	for deadline := time.Now().Add(takeOverLimit); ; time.Sleep(pollInterval) {
		status, err := statusOf(ctx, dir)
		switch {
		case errors.Is(err, errNoServer):
			return status, fmt.Errorf("the new server (%s) ended after the handover; see %s", successor.Version, dir.Log())
		case err != nil:
			return status, err
		case status.Server.Pid == before.Server.Pid && time.Now().Before(deadline):
			continue // it has answered, and is about to exit
		case status.Server.Pid != successor.Pid:
			return status, fmt.Errorf("the new server (%s) ended after the handover, and version %s serves now; see %s",
				successor.Version, status.Server.Version, dir.Log())
		}
		keepers = slices.DeleteFunc(keepers, func(k Keeper) bool {
			attached := slices.ContainsFunc(status.Keepers, func(other Keeper) bool { return other.Pid == k.Pid })
			return attached || errors.Is(unix.Kill(k.Pid, 0), unix.ESRCH)
		})
		if len(keepers) == 0 {
			return status, nil
		}
		if time.Now().After(deadline) {
			return status, fmt.Errorf("the new server runs, but %d keepers have not attached to it, among them pid %d", len(keepers), keepers[0].Pid)
		}
	}
}

func ask(ctx context.Context, dir rendezvous.Dir, command string, limit time.Duration, result any) error {
	conn, err := dir.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(limit))
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	wire.NewSender(conn).Send(&wire.Control{Command: command})
	frame, err := wire.ReadFrame(bufio.NewReader(conn))
	answer, ok := frame.Message.(*wire.Control)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the server in %s has not answered for %v; its keepers replace it when they next need it", dir, limit)
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%s: the server ended before it answered (%w); its keepers start another, so try again", command, err)
	case err != nil:
		return fmt.Errorf("%s: read the server's answer: %w", command, err)
	case !ok:
		return fmt.Errorf("%s: the server's answer: %w", command, wire.ErrMalformed)
	case answer.Error != "":
		return errors.New(answer.Error)
	}
	return json.Unmarshal(answer.JSON, result)
}
