package ledgerfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// ErrTorn is the complaint about a File that is Torn.
var ErrTorn = errors.New("the last write to the record was cut short")

// Why a file does not yield a record.
var (
	ErrDamaged     = errors.New("damaged record")
	ErrNewerFormat = errors.New("record of a newer format")
)

const (
	magic   = "sandboxshim-ledger "
	version = 1

	sectorSize = 512
	labelSize  = len("created ")
	prefixSize = labelSize + len("01234567 ")
	minPadding = 8
	filler     = "-"

	maxName    = 1024
	maxBundle  = 4096
	maxBootID  = 64
	maxPodName = 256
	maxError   = 2048
	// maxFileSize leaves room for every byte of those to be escaped.
	maxFileSize = 64 << 10
)

// castagnoli is made on first use, which the shim's start and delete commands never reach.
var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

// A slot is a line of the last sector.
type slot struct {
	label        string
	offset, size int
}

var (
	createdSlot = slot{"created ", 0, 48}
	startedSlot = slot{"started ", 48, 96}
	endedSlot   = slot{"ended   ", 144, 368}
)

const runLabel = "run     "

type runLine struct {
	Namespace string    `json:"namespace"`
	ID        string    `json:"id"`
	RunID     string    `json:"run_id"`
	Name      string    `json:"name,omitempty"`
	Bundle    string    `json:"bundle,omitempty"`
	BootID    string    `json:"boot_id"`
	CreatedAt time.Time `json:"created_at"`
	Identity
	StartError  string `json:"start_error,omitempty"`
	FollowsStop bool   `json:"follows_stop,omitempty"`

	BootNumber         uint64        `json:"boot_number,omitempty"`
	CreatedUptime      time.Duration `json:"created_uptime_ns,omitempty"`
	ContainerCreatedAt time.Time     `json:"container_created_at,omitzero"`
	WorkDirID          string        `json:"work_dir_id,omitempty"`
}

type progressLine struct {
	Pid       uint32    `json:"pid"`
	StartedAt time.Time `json:"started_at,omitzero"`
}

type endedLine struct {
	progressLine
	ExitedAt     time.Time     `json:"exited_at"`
	ExitCode     *uint32       `json:"exit_code"`
	Signal       int           `json:"signal"`
	OOMKilled    bool          `json:"oom_killed"`
	OOMKills     uint64        `json:"oom_kills"`
	CPUTime      time.Duration `json:"cpu_ns"`
	PeakMemory   uint64        `json:"peak_bytes"`
	Source       Source        `json:"source"`
	Stop         Stop          `json:"stop,omitempty"`
	StopSignal   int           `json:"stop_signal,omitempty"`
	DuringOutage bool          `json:"outage,omitempty"`
}

// File is a decoded record file.
type File struct {
	Record
	// Torn says that the run has not ended, and that a write to it was cut short.
	Torn bool

	slotsAt int
}

// Size returns the length of the file.
func (f File) Size() uint32 { return uint32(f.slotsAt + sectorSize) }

// A Patch fills one slot of a file.
type Patch struct {
	Offset int64
	Data   []byte
}

// Encode returns a whole file for r. Overlong text is cut rather than refused.
func Encode(r Record) ([]byte, error) {
	line, err := encodeLine(r.RunID, runLabel, runLine{
		Namespace: r.Namespace, ID: r.ID, RunID: r.RunID,
		Name: ClipName(r.Name), Bundle: clip(r.Bundle, maxBundle), BootID: clip(r.BootID, maxBootID),
		CreatedAt: r.CreatedAt.UTC(), Identity: r.Clipped(), StartError: ClipError(r.StartError), FollowsStop: r.FollowsStop,
		BootNumber: r.BootNumber, CreatedUptime: r.CreatedUptime, ContainerCreatedAt: r.ContainerCreatedAt.UTC(), WorkDirID: r.WorkDirID,
	})
	if err != nil {
		return nil, err
	}
	data := fmt.Appendf(nil, "%s%d\n%s", magic, version, line)
	empty := File{Record: Record{RunID: r.RunID}, slotsAt: (len(data) + minPadding + sectorSize) / sectorSize * sectorSize}
	data = pad(data, " ", empty.slotsAt)
	for _, s := range []slot{createdSlot, startedSlot, endedSlot} {
		data = pad(data, filler, len(data)+s.size)
	}
	patch, err := empty.Advance(r)
	if err != nil {
		return nil, err
	}
	copy(data[patch.Offset:], patch.Data)
	return data, nil
}

// Advance returns the write that takes f as far as r has come. It is empty if f is there already.
func (f File) Advance(r Record) (Patch, error) {
	progress := progressLine{Pid: r.Pid, StartedAt: r.StartedAt.UTC()}
	if progress.Pid == 0 {
		progress.Pid = f.Pid
	}
	if progress.StartedAt.IsZero() {
		progress.StartedAt = f.StartedAt
	}
	switch {
	case f.Ended():
		return Patch{}, nil
	case r.Ended():
		end := endedLine{
			progressLine: progress, ExitedAt: r.ExitedAt.UTC(), ExitCode: r.ExitCode, Signal: r.Signal,
			OOMKilled: r.OOMKilled, OOMKills: r.OOMKills, CPUTime: r.CPUTime, PeakMemory: r.PeakMemory, Source: r.Source,
			Stop: r.Stop, StopSignal: r.StopSignal, DuringOutage: r.DuringOutage,
		}
		if err := end.validate(); err != nil {
			return Patch{}, err
		}
		return f.fill(endedSlot, end)
	case !f.StartedAt.IsZero():
		return Patch{}, nil
	case !r.StartedAt.IsZero():
		return f.fill(startedSlot, progress)
	case f.Pid == 0 && r.Pid != 0:
		return f.fill(createdSlot, progress)
	default:
		return Patch{}, nil
	}
}

func (f File) fill(s slot, value any) (Patch, error) {
	line, err := encodeLine(f.RunID, s.label, value)
	if err != nil {
		return Patch{}, err
	}
	if len(line)+minPadding >= s.size {
		return Patch{}, fmt.Errorf("line %q does not fit in %d bytes", line, s.size)
	}
	return Patch{Offset: int64(f.slotsAt + s.offset), Data: pad(line, " ", s.size)}, nil
}

// ValidateEnd checks that a record has all that every ended run has.
func ValidateEnd(r Record) error {
	return endedLine{Source: r.Source, ExitedAt: r.ExitedAt, ExitCode: r.ExitCode}.validate()
}

func (e endedLine) validate() error {
	switch {
	case e.Source == "":
		return errors.New("the exit has no source")
	case e.ExitedAt.IsZero():
		return errors.New("the exit has no time")
	case e.Source == SourceWait && e.ExitCode == nil:
		return errors.New("the exit was observed but has no code")
	}
	return nil
}

// Decode parses the file of the run key. Its error is ErrDamaged or ErrNewerFormat.
func Decode(key Key, data []byte) (File, error) {
	first, _, _ := bytes.Cut(data, []byte("\n"))
	number, ok := bytes.CutPrefix(first, []byte(magic))
	format, err := strconv.ParseUint(string(number), 10, 32)
	if !ok || err != nil || format < version {
		return File{}, fmt.Errorf("%w: it does not start with %q and a version", ErrDamaged, magic)
	}
	if format > version {
		return File{}, fmt.Errorf("%w: format %d, and this program reads up to %d", ErrNewerFormat, format, version)
	}
	f, err := decodeLines(key, data, len(first)+1)
	if err != nil {
		return File{}, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return f, nil
}

func decodeLines(key Key, data []byte, runAt int) (File, error) {
	f := File{slotsAt: len(data) - sectorSize}
	if len(data)%sectorSize != 0 || f.slotsAt <= runAt || len(data) > maxFileSize {
		return f, fmt.Errorf("no record is %d bytes long", len(data))
	}
	var run runLine
	if err := decodeLine(key.RunID, runLabel, data[runAt:f.slotsAt], &run); err != nil {
		return f, fmt.Errorf("run line: %w", err)
	}
	f.Namespace, f.ID, f.RunID = run.Namespace, run.ID, run.RunID
	f.Name, f.Bundle, f.BootID, f.CreatedAt = run.Name, run.Bundle, run.BootID, run.CreatedAt
	f.Identity, f.StartError, f.FollowsStop = run.Identity, run.StartError, run.FollowsStop
	f.BootNumber, f.CreatedUptime, f.ContainerCreatedAt, f.WorkDirID = run.BootNumber, run.CreatedUptime, run.ContainerCreatedAt, run.WorkDirID
	if KeyOf(f.Record) != key {
		return f, fmt.Errorf("it belongs to %q", KeyOf(f.Record))
	}

	// Each slot repeats the one before it, so the last that is filled says everything.
	var last endedLine
	var found, ended bool
	for _, s := range slices.Backward([]slot{createdSlot, startedSlot, endedSlot}) {
		var into any
		switch {
		case found:
		case s == endedSlot:
			into = &last
		default:
			into = &last.progressLine
		}
		switch err := decodeLine(key.RunID, s.label, data[f.slotsAt+s.offset:][:s.size], into); {
		case err == nil:
			found, ended = true, ended || s == endedSlot
		case errors.Is(err, errTorn):
			f.Torn = !ended
		case !errors.Is(err, errEmpty):
			return f, fmt.Errorf("%s line: %w", strings.TrimSpace(s.label), err)
		}
	}
	if ended {
		if err := last.validate(); err != nil {
			return f, err
		}
	}
	f.Pid, f.StartedAt = last.Pid, last.StartedAt
	f.ExitedAt, f.ExitCode, f.Signal, f.Source = last.ExitedAt, last.ExitCode, last.Signal, last.Source
	f.OOMKilled, f.OOMKills, f.CPUTime, f.PeakMemory = last.OOMKilled, last.OOMKills, last.CPUTime, last.PeakMemory
	f.Stop, f.StopSignal, f.DuringOutage = last.Stop, last.StopSignal, last.DuringOutage
	return f, nil
}

var (
	errEmpty    = errors.New("not written")
	errTorn     = errors.New("written in part")
	errChecksum = errors.New("checksum does not match")
)

func encodeLine(runID, label string, value any) ([]byte, error) {
	body, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	return append(linePrefix(runID, label, body), body...), nil
}

// decodeLine checks a padded line, and parses it unless into is nil.
func decodeLine(runID, label string, line []byte, into any) error {
	line, ok := bytes.CutSuffix(line, []byte("\n"))
	if !ok {
		return errors.New("no end of line")
	}
	written := bytes.TrimRight(line, filler)
	if len(written) == 0 {
		return errEmpty
	}
	text := bytes.TrimRight(written, " ")
	if len(text) > prefixSize && bytes.HasPrefix(text, linePrefix(runID, label, text[prefixSize:])) {
		if into == nil {
			return nil
		}
		return json.Unmarshal(text[prefixSize:], into)
	}
	if n := min(len(written), labelSize); len(line)-len(written) >= minPadding && string(written[:n]) == label[:n] {
		return errTorn
	}
	return errChecksum
}

func linePrefix(runID, label string, body []byte) []byte {
	sum := crc32.Checksum([]byte(runID+label), castagnoli())
	return fmt.Appendf(nil, "%s%08x ", label, crc32.Update(sum, castagnoli(), body))
}

// pad ends the last line of data so that data is size bytes long.
func pad(data []byte, with string, size int) []byte {
	return append(append(data, strings.Repeat(with, size-len(data)-1)...), '\n')
}

// ClipName returns a container's name as a record holds it.
func ClipName(name string) string { return clip(name, maxName) }

// ClipError returns the text of an error as a record holds it.
func ClipError(text string) string { return clip(text, maxError) }

func clip(s string, limit int) string {
	s = strings.ToValidUTF8(s, "\uFFFD")
	return strings.ToValidUTF8(s[:min(len(s), limit)], "")
}
