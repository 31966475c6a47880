// Package ledgerfile defines the ledger's files: their names and their format.
// Package ledger reads them and package ledgerstore writes them.
//
// # Layout
//
//	runs/NAMESPACE/S/ID@RUN       the record; S is the first digit of ID's tag
//	held/NAMESPACE@ID@RUN         hard link, while the run's task exists
//	names/NAMESPACE/S/TAG@ID@RUN  hard link, if the container has a name; TAG is the name's tag
//	damaged/NAMESPACE@ID@RUN@N    a record that was set aside at Unix time N (nanoseconds)
//	elsewhere/HASH                symbolic link to another ledger directory
//	start-failures/               the same layout again, for containers that failed to start
//	index/NAMESPACE@S             a summary of the ended runs in runs/NAMESPACE/S
//	tmp/, sweep                   the writers' own; safe to lose
//
// A tag is a CRC-32C in eight hex digits. No identifier can contain "@" or "/".
//
// # Format 1
//
// A record is five lines of text, and never changes its size:
//
//	sandboxshim-ledger 1
//	run     SUM {"namespace":…}  padded so that the file so far fills whole 512-byte sectors
//	created SUM {"pid":…}        48 bytes
//	started SUM {"pid":…}        96 bytes
//	ended   SUM {"pid":…}        368 bytes
//
// Every later format starts with the same first line and a higher number.
//
// SUM is the CRC-32C of the run's identity (RUN), the label and the JSON, so a
// line from another record does not pass. At least eight spaces pad each line.
// Unknown JSON fields are ignored.
//
// The first two lines are flushed before the file gets its name. The other three
// are slots, which start as dashes and are filled in place, once each. So a write
// needs no new space, and cannot harm what an earlier one flushed. The slots share
// one sector, which a disk writes whole or not at all.
//
// Should a write be cut short all the same, its slot still ends in at least eight
// dashes. Such a slot is torn: it was never flushed, so nobody was told of it, and
// it counts as empty. Any other departure from the format is damage, and makes the
// whole record unreadable. Zeros and truncation, which are what failing storage
// leaves, are therefore never taken for a run that has not ended.
//
// # Start failures
//
// They are kept apart, because the first readers take every record in runs/ for a
// process. Each is written whole, with the error in its run line. One with a pid
// is no row of its own: it explains the run of the same key, whose Start failed.
//
// # Indexes
//
// An index has the end time of each run that had ended at the last sweep, and
// totals of all runs that it has ever had. An ended record never changes, so an
// index is never wrong, only incomplete: readers list the directory, and read the
// records that it lacks. A sweep saves it before it removes a record, so the
// totals plus the runs that it lacks never fall.
package ledgerfile
