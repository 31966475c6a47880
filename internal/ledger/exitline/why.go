package exitline

import (
	"cmp"
	"fmt"
	"regexp"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Why says in words how a run ended. After a failed start it quotes the runtime, whose text may hold any character.
func Why(r ledgerfile.Record) string {
	var words string
	switch ledgerfile.ReasonOf(r) {
	case ledgerfile.OutOfMemory:
		return "killed: out of memory"
	case ledgerfile.Completed:
		words = "completed"
	case ledgerfile.Error:
		words = "exited with an error"
	case ledgerfile.Stopped:
		words = "stopped"
	case ledgerfile.Restarted:
		words = "stopped and restarted"
	case ledgerfile.StopIgnored:
		if words = "killed after " + signalName(r.StopSignal) + " was ignored"; r.Restarted {
			words += ", and restarted"
		}
	case ledgerfile.KilledFromOutside:
		words = "killed from outside (" + signalName(r.Signal) + ")"
	case ledgerfile.Killed, ledgerfile.Signaled:
		words = "killed by " + signalName(r.Signal)
	case ledgerfile.NeverStarted:
		words = "never started"
	case ledgerfile.StartFailed:
		words = "failed to start: " + r.StartError
	case ledgerfile.ShimLost:
		words = "shim lost (not authoritative)"
	case ledgerfile.Shutdown:
		words = "ended by a shutdown (not authoritative)"
	case ledgerfile.Reboot:
		words = "lost in a reboot (not authoritative)"
	default:
		words = fmt.Sprintf("%s (not authoritative)", r.Source)
	}
	if r.OOMKills > 0 {
		words += fmt.Sprintf("; OOM kills in the container: %d", r.OOMKills)
	}
	return words
}

// runtimesPreamble is what comes before the cause in nearly every error of a failed start.
var runtimesPreamble = regexp.MustCompile(`(OCI runtime \w+ failed: |\w+ \w+ failed: unable to start container process: |error during container init: )+`)

// Brief shortens what Why says, for people to read.
func Brief(why string) string { return runtimesPreamble.ReplaceAllString(why, "") }

func signalName(signal int) string {
	return cmp.Or(unix.SignalName(syscall.Signal(signal)), fmt.Sprint("signal ", signal))
}

// Ran returns about how long a run's process lived, if that is known.
func Ran(r ledgerfile.Record) (_ time.Duration, known bool) {
	seenToEnd := r.Authoritative() || r.Source == ledgerfile.SourceShutdown
	// A run seems to end before its start if the clock was set back meanwhile.
	if !seenToEnd || r.StartedAt.IsZero() || r.ExitedAt.Before(r.StartedAt) {
		return 0, false
	}
	if ran := r.ExitedAt.Sub(r.StartedAt); ran >= time.Minute {
		return ran.Round(time.Second), true
	}
	return r.ExitedAt.Sub(r.StartedAt).Round(time.Millisecond), true
}
