package ledgerfile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"sort"

	"golang.org/x/sys/unix"
)

// An Index sums up the ended runs of a shard, as of some time. See the package comment.
type Index struct {
	// Totals counts every run that has ever been added.
	Totals Totals
	// Entries are in order of Name.
	Entries []Entry
}

// Totals counts runs.
type Totals struct {
	// ByReason has room for reasons that later versions add. A restarted run counts as
	// Stopped or Killed when it ends, and as Restarted with its next attempt.
	ByReason     [32]uint64
	DuringOutage uint64
	LostKeepers  uint64
}

// Count adds an ended run.
func (t *Totals) Count(r Record) {
	if IsRoutinePause(r) {
		return
	}
	reason := ReasonOf(r)
	if t.ByReason[reason]++; r.FollowsStop && reason != NotAnExit {
		t.ByReason[Restarted]++
	}
	if r.DuringOutage {
		t.DuringOutage++
	}
	// A pod's containers share a keeper, for which the pause container stands.
	if r.Source == SourceShimLost && (r.Pause || r.PodName == "") {
		t.LostKeepers++
	}
}

// Add adds other totals.
func (t *Totals) Add(other Totals) {
	for reason, n := range other.ByReason {
		t.ByReason[reason] += n
	}
	t.DuringOutage += other.DuringOutage
	t.LostKeepers += other.LostKeepers
}

// An Entry stands for the record of an ended run.
type Entry struct {
	// Name is the HashName of the record's file name.
	Name uint64
	// EndedAt is in Unix nanoseconds.
	EndedAt int64
	Size    uint32
	// Seen is for the reader's own use, and is not stored.
	Seen bool
}

// NewEntry returns the entry of an ended run.
func NewEntry(name []byte, f File) Entry {
	return Entry{Name: HashName(name), EndedAt: f.ExitedAt.UnixNano(), Size: f.Size()}
}

// HashName joins two checksums that processors compute quickly.
func HashName(name []byte) uint64 {
	return uint64(crc32.Checksum(name, castagnoli()))<<32 | uint64(crc32.ChecksumIEEE(name))
}

// Find returns the entry for a record's file name, or nil.
func (x *Index) Find(name []byte) *Entry {
	// A scan calls this for every record, and sort.Search is inlined with its function.
	hash := HashName(name)
	if i := sort.Search(len(x.Entries), func(i int) bool { return x.Entries[i].Name >= hash }); i < len(x.Entries) && x.Entries[i].Name == hash {
		return &x.Entries[i]
	}
	return nil
}

// Add sorts some entries, and merges them into the index.
func (x *Index) Add(entries []Entry) {
	slices.SortFunc(entries, byName)
	old, added := len(x.Entries)-1, len(entries)-1
	x.Entries = append(x.Entries, entries...)
	for added >= 0 {
		if to := &x.Entries[old+added+1]; old >= 0 && x.Entries[old].Name > entries[added].Name {
			*to, old = x.Entries[old], old-1
		} else {
			*to, added = entries[added], added-1
		}
	}
}

// Sort restores the order after entries have been appended.
func (x *Index) Sort() { slices.SortFunc(x.Entries, byName) }

func byName(a, b Entry) int { return cmp.Compare(a.Name, b.Name) }

const (
	indexMagic = "sandboxshim-index 1\n"
	entrySize  = 8 + 8 + 4
)

var order = binary.LittleEndian

// Encode returns the index's file: the magic line, the totals, the entries and a CRC-32C.
func (x *Index) Encode() []byte {
	data := slices.Grow([]byte(indexMagic), binary.Size(x.Totals)+len(x.Entries)*entrySize+crc32.Size)
	data, _ = binary.Append(data, order, x.Totals) // It has a fixed size.
	for _, e := range x.Entries {
		data = order.AppendUint32(order.AppendUint64(order.AppendUint64(data, e.Name), uint64(e.EndedAt)), e.Size)
	}
	return order.AppendUint32(data, crc32.Checksum(data, castagnoli()))
}

// ReadIndex returns the shard's index, which is empty if its file is missing or damaged.
func (s Shard) ReadIndex() Index { return readIndex(s.IndexPath()) }

// ReadSuperseded is ReadIndex for the runs that a later one of their ID has followed. Their entries have only a name.
func (s Shard) ReadSuperseded() Index { return readIndex(s.SupersededPath()) }

func readIndex(path string) (x Index) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return Index{}
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || info.Size() < crc32.Size {
		return Index{}
	}
	data := make([]byte, info.Size())
	_, err = io.ReadFull(file, data)
	data, sum := data[:len(data)-crc32.Size], order.Uint32(data[len(data)-crc32.Size:])
	body, ours := bytes.CutPrefix(data, []byte(indexMagic))
	if err != nil || !ours || sum != crc32.Checksum(data, castagnoli()) {
		return Index{}
	}
	n, err := binary.Decode(body, order, &x.Totals)
	if err != nil || (len(body)-n)%entrySize != 0 {
		return Index{}
	}
	count := (len(body) - n) / entrySize
	x.Entries = make([]Entry, 0, count+count/32) // with room for the runs since the sweep
	for e := range slices.Chunk(body[n:], entrySize) {
		x.Entries = append(x.Entries, Entry{Name: order.Uint64(e), EndedAt: int64(order.Uint64(e[8:])), Size: order.Uint32(e[16:])})
	}
	return x
}
