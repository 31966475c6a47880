package ledgerfile

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// life returns a run as it is when reserved, created, started and ended.
func life() []Record {
	at := time.Date(2026, 3, 1, 12, 0, 0, 123456789, time.UTC)
	reserved := Record{
		Namespace: "default", ID: "web", RunID: strings.Repeat("ab", 16), Name: "front",
		Bundle: "/run/bundle", BootID: "boot", CreatedAt: at,
	}
	created := reserved
	created.Pid = 4242
	started := created
	started.StartedAt = at.Add(time.Second)
	ended := started
	ended.ExitedAt, ended.ExitCode, ended.Signal, ended.Source = at.Add(time.Minute), new(uint32(137)), 9, SourceWait
	ended.OOMKilled, ended.OOMKills, ended.CPUTime, ended.PeakMemory = true, 2, time.Second, 1<<20
	return []Record{reserved, created, started, ended}
}

// writeLife returns the file as it is after each stage, and the patch that made it so.
func writeLife(t testing.TB) (files [][]byte, patches []Patch) {
	stages := life()
	data, err := Encode(stages[0])
	require.NoError(t, err)
	for _, stage := range stages {
		f, err := Decode(KeyOf(stage), data)
		require.NoError(t, err)
		patch, err := f.Advance(stage)
		require.NoError(t, err)
		copy(data[patch.Offset:], patch.Data)
		files, patches = append(files, slices.Clone(data)), append(patches, patch)
	}
	return files, patches
}

func TestEveryStageReadsBack(t *testing.T) {
	files, _ := writeLife(t)
	for i, want := range life() {
		whole, err := Encode(want)
		require.NoError(t, err)
		for _, data := range [][]byte{files[i], whole} {
			f, err := Decode(KeyOf(want), data)
			require.NoError(t, err)
			assert.Equal(t, want, f.Record)
			assert.False(t, f.Torn)
			assert.Len(t, data, 2*sectorSize)
		}
	}
}

func TestNoSlotIsWrittenTwice(t *testing.T) {
	files, _ := writeLife(t)
	for i, stage := range life() {
		f, err := Decode(KeyOf(stage), files[i])
		require.NoError(t, err)
		for _, earlier := range life()[:i+1] {
			earlier.Pid *= 2
			patch, err := f.Advance(earlier)
			require.NoError(t, err)
			assert.Empty(t, patch.Data)
		}
	}
}

func TestWriteCutShortLeavesTheStageBeforeOrAfter(t *testing.T) {
	files, patches := writeLife(t)
	stages := life()
	for i := 1; i < len(stages); i++ {
		for n := 1; n < len(patches[i].Data); n++ {
			data := slices.Clone(files[i-1])
			copy(data[patches[i].Offset:], patches[i].Data[:n])
			f, err := Decode(KeyOf(stages[i]), data)
			require.NoError(t, err, "stage %d cut at %d", i, n)
			want := stages[i]
			if n < len(bytes.TrimRight(patches[i].Data, " \n")) {
				want = stages[i-1]
			}
			require.Equal(t, want, f.Record, "stage %d cut at %d", i, n)
			require.Equal(t, want != stages[i], f.Torn, "stage %d cut at %d", i, n)
		}
	}
}

func TestNoChangedByteAltersAnExit(t *testing.T) {
	files, _ := writeLife(t)
	want, good := life()[3], files[3]
	for at := range good {
		values := []byte{0, ' ', '-', '\n', '0'}
		for bit := range 8 {
			values = append(values, good[at]^1<<bit)
		}
		for _, value := range values {
			data := slices.Clone(good)
			data[at] = value
			// A dash at the end of the padding is the one change that passes, and it says nothing.
			if f, err := Decode(KeyOf(want), data); err == nil {
				require.Equal(t, want, f.Record, "byte %d set to %q", at, value)
				require.True(t, value == good[at] || (value == '-' && good[at+1] == '\n'), "byte %d set to %q", at, value)
			}
		}
	}
}

func TestLostBytesAreDamage(t *testing.T) {
	files, _ := writeLife(t)
	key, good := KeyOf(life()[3]), files[3]
	for n := range good {
		_, err := Decode(key, good[:n])
		require.ErrorIs(t, err, ErrDamaged, "truncated to %d", n)
		_, err = Decode(key, slices.Concat(good[:n], make([]byte, len(good)-n)))
		require.ErrorIs(t, err, ErrDamaged, "zeros from %d", n)
	}
}

func TestAnotherRunsDataIsDamage(t *testing.T) {
	files, patches := writeLife(t)
	other := life()[0]
	other.ID = "db"
	_, err := Decode(KeyOf(other), files[3])
	require.ErrorIs(t, err, ErrDamaged)

	other.RunID = strings.Repeat("cd", 16)
	data, err := Encode(other)
	require.NoError(t, err)
	copy(data[patches[3].Offset:], patches[3].Data)
	_, err = Decode(KeyOf(other), data)
	require.ErrorIs(t, err, ErrDamaged)
}

func TestNewerFormatIsNotDamage(t *testing.T) {
	_, err := Decode(KeyOf(life()[0]), []byte("sandboxshim-ledger 12\n\x00anything"))
	require.ErrorIs(t, err, ErrNewerFormat)
	require.NotErrorIs(t, err, ErrDamaged)
}

func TestLargestValuesFit(t *testing.T) {
	for _, r := range life() {
		r.Name, r.Bundle, r.BootID = strings.Repeat("\x01", 1<<20), strings.Repeat("<", 1<<20), strings.Repeat("é", 1<<20)
		r.Pid = math.MaxUint32
		if r.Ended() {
			r.ExitCode, r.Signal, r.Source, r.OOMKilled = new(uint32(math.MaxUint32)), math.MinInt, SourceShimLost, false
			r.OOMKills, r.CPUTime, r.PeakMemory = math.MaxUint64, math.MinInt64, math.MaxUint64
		}
		data, err := Encode(r)
		require.NoError(t, err)
		f, err := Decode(KeyOf(r), data)
		require.NoError(t, err)
		r.Name, r.Bundle, r.BootID = r.Name[:maxName], r.Bundle[:maxBundle], r.BootID[:maxBootID]
		assert.Equal(t, r, f.Record)
	}
}

func TestSettleNeverPrecedesTheStart(t *testing.T) {
	running := life()[2]
	assert.Equal(t, running, Boot{ID: running.BootID}.Settle(running))
	later := running.StartedAt.Add(time.Hour)
	assert.Equal(t, later, Boot{ID: "next", Time: later}.Settle(running).ExitedAt)
	assert.Equal(t, running.StartedAt, Boot{ID: "next", Time: time.Unix(0, 0)}.Settle(running).ExitedAt)
}

func FuzzDecode(f *testing.F) {
	files, _ := writeLife(f)
	for _, data := range files {
		f.Add(data, []byte(`{"source":"wait","exited_at":"2026-03-01T12:00:00Z","exit_code":1}`))
	}
	key := KeyOf(life()[0])
	f.Fuzz(func(t *testing.T, data, body []byte) {
		inputs := [][]byte{data}
		// Mutation alone seldom gets past a checksum.
		if line := append(linePrefix(key.RunID, endedSlot.label, body), body...); len(line) < endedSlot.size {
			inputs = append(inputs, slices.Concat(files[2][:sectorSize+endedSlot.offset], pad(line, " ", endedSlot.size)))
		}
		for _, input := range inputs {
			file, err := Decode(key, input)
			if err != nil {
				require.Zero(t, file)
				continue
			}
			require.Equal(t, key, KeyOf(file.Record))
			require.Equal(t, file.Ended(), !file.ExitedAt.IsZero())
			require.False(t, file.Source == SourceWait && file.ExitCode == nil)
			patch, err := file.Advance(life()[3])
			if err == nil {
				input = slices.Clone(input)
				copy(input[patch.Offset:], patch.Data)
				file, err = Decode(key, input)
				require.NoError(t, err)
				require.True(t, file.Ended())
			}
		}
	})
}
