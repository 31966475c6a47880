#!/bin/sh
# Usage: disk.sh IMAGE ROOT KERNEL PAYLOAD
#
# Makes the guest's disk from the Debian root, the kernel's modules, the files
# beside this script and PAYLOAD, which becomes /usr/local.
set -eu

image=$1 root=$2 kernel=$3 payload=$4
tree=$image.tree
rm -rf "$image" "$tree"
trap 'rm -rf "$tree"' EXIT

# The tree is hard links into its sources: replace its files, never edit them.
cp -al "$root" "$tree"
cp -al "$kernel/modules" "$tree/usr/lib/"
cp -RLl "$payload/." "$tree/usr/local/"
cp -R --remove-destination "$(dirname "$0")/files/." "$tree/"

chroot "$tree" depmod "$(ls "$kernel/modules")"

units=$tree/etc/systemd/system
ln -s /usr/local/lib/systemd/system/containerd.service ../test-shell.service "$units/multi-user.target.wants/"
# Under emulation each needless unit costs about a second of every boot.
rm -r "$tree/usr/lib/systemd/system-generators" "$tree/usr/lib/systemd/system/sysinit.target.wants"
for unit in getty.target getty-static.service timers.target modprobe@.service run-lock.mount \
	systemd-journal-flush.service systemd-pstore.service systemd-remount-fs.service tmp.mount; do
	ln -s /dev/null "$units/$unit"
done
# logind is only for the rootless test, which starts it.
rm "$tree/usr/lib/systemd/system/multi-user.target.wants/systemd-logind.service"

mke2fs -q -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 -d "$tree" "$image" 4G >/dev/null
