package ledgerstore

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// bootNumber returns the number of a boot, which it gives to this boot if that has
// none yet. For an earlier boot it is too late, and the number may be 0.
func (s *Store) bootNumber(id string) (uint64, error) {
	if number := readBootNumber(s.boots, id); number != 0 {
		return number, nil
	}
	boot, err := ledgerfile.ThisBoot()
	if err != nil || boot.ID != id {
		return 0, err
	}
	// Every new ledger's first record comes this way, and an ordinary one does not.
	if err := s.begin(); err != nil {
		return 0, err
	}
	given, next, err := bootNumbersIn(s.boots, id)
	if err != nil {
		return 0, err
	}
	if s.home != "" {
		// A place that cannot be read must not stop this one.
		places, _ := s.home.Places()
		for _, place := range places {
			givenThere, nextThere, _ := bootNumbersIn(place.Boots(), id)
			given, next = cmp.Or(given, givenThere), max(next, nextThere)
		}
	}
	// Starting from the boot's time lets the ledger go on above the numbers of a place that is out of reach.
	number := cmp.Or(given, max(next, uint64(max(boot.Time.Unix(), 1))))
	// Of several writers the first wins, and all read its number back.
	err = symlinkOnce(strconv.FormatUint(number, 10), filepath.Join(s.boots, id))
	return readBootNumber(s.boots, id), err
}

// bootNumbersIn returns the number that a directory has given a boot, or 0, and one that is above all of its numbers.
func bootNumbersIn(dir, id string) (given, next uint64, _ error) {
	boots, err := ledgerfile.Entries(dir)
	for _, other := range boots {
		next = max(next, readBootNumber(dir, other)+1)
	}
	return readBootNumber(dir, id), next, err
}

// readBootNumber returns 0 if the boot has no number.
func readBootNumber(dir, id string) uint64 {
	target, _ := os.Readlink(filepath.Join(dir, id))
	number, _ := strconv.ParseUint(target, 10, 64)
	return number
}
