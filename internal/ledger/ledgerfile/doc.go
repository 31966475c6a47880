// Package ledgerfile defines the ledger's files: their names and their format.
// Package ledgerscan reads them and package ledgerstore writes them.
//
// # Layout
//
//	runs/NAMESPACE/S/ID@RUN       the record; S is the first digit of ID's tag
//	held/NAMESPACE@ID@RUN         hard link, while the run's task exists
//	names/NAMESPACE/S/TAG@ID@RUN  hard link, if the container has a name; TAG is the name's tag
//	damaged/NAMESPACE@ID@RUN@N    a record that was set aside at Unix time N (nanoseconds)
//	boots/BOOT                    symbolic link whose target is the number of the boot with that ID
//	elsewhere/HASH                symbolic link to another ledger directory
//	start-failures/               the same layout again, for containers that failed to start
//	index/NAMESPACE@S             a summary of the ended runs in runs/NAMESPACE/S
//	index/NAMESPACE@S@superseded  those of them that a later run of their ID has followed
//	forgotten                     whose runs may have been removed
//	../LEDGER.used                symbolic link, beside the default place: there has been a ledger
//	sweep                         notes of the last sweep
//	tmp/                          the writers' own; safe to lose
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
// # Order
//
// Runs are ordered by their boot's number, and then by the uptime at their creation.
// The first writer in a boot gives it a number above all in boots/. Neither part
// depends on when the record is written, so a late record takes its proper place.
// The records of earlier versions have neither, and are placed by the wall clock.
//
// # Start failures
//
// They are kept apart, because the first readers take every record in runs/ for a
// process. Each is written whole, with the error in its run line. One with a pid
// is no row of its own: it explains the run of the same key, whose Start failed.
//
// # Forgotten containers
//
// The lack of a record shows that a container never ran only if none has been removed.
// So a hash of namespace and ID picks one of the slots of the file "forgotten", which has
// the latest creation time of a container that has lost a run. The slot is flushed before the
// run goes. A ledger that is not its containerd's first starts with the present in every slot.
// Without a readable file, any container may have been forgotten. So may any from before
// the sweep of an earlier version, whose notes in "sweep" lack the field "forgets".
//
// # Indexes
//
// An index has the end time of each run that had ended at the last sweep, and
// totals of all runs that it has ever had. An ended record never changes, so an
// index is never wrong, only incomplete: readers list the directory, and read the
// records that it lacks. A sweep saves it before it removes a record, so the
// totals plus the runs that it lacks never fall. The index of superseded runs
// is as safe to lack. It saves a reader that wants an ID's last run from opening all.
package ledgerfile
