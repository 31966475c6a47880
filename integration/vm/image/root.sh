#!/bin/sh
# Usage: root.sh DIR
#
# Builds the guest's Debian root in DIR. It is trixie, because bookworm's crun
# refuses the version of the runtime spec that containerd 2 writes.
set -eu

dir=$1
rm -rf "$dir" "$dir.tmp"
mkdir -p "$(dirname "$dir")"

# shellcheck disable=SC2016
mmdebstrap --quiet --variant=essential --architectures=amd64 \
	--include=systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,passwd \
	--include=kmod,procps,iproute2,iptables,uidmap,crun,criu,rootlesskit,slirp4netns \
	--dpkgopt='path-exclude=/usr/share/doc/*' \
	--dpkgopt='path-exclude=/usr/share/locale/*' \
	--dpkgopt='path-exclude=/usr/share/man/*' \
	--customize-hook='chroot "$1" useradd --create-home --uid 1000 user' \
	--customize-hook='rm -f "$1"/etc/resolv.conf; : >"$1"/etc/resolv.conf; echo guest >"$1"/etc/hostname' \
	trixie "$dir.tmp"
mv "$dir.tmp" "$dir"
