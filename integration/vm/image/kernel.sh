#!/bin/sh
# Usage: kernel.sh SUITE DIR
#
# Unpacks the cloud kernel of a Debian release into DIR, as DIR/vmlinuz and
# DIR/modules. It has NVMe and ext4 built in, so it boots with no initramfs.
set -eu

suite=$1
dir=$(realpath -m "$2")
rm -rf "$dir" "$dir.tmp"
mkdir -p "$dir.tmp"

# mmdebstrap lends its apt set-up for the suite; the dependencies are not needed.
# shellcheck disable=SC2016
mmdebstrap --quiet --variant=extract --architectures=amd64 --extract-hook='
	export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
	cd "$1"
	image=$(apt-cache depends linux-image-cloud-amd64 | sed -n "s/.*Depends: //p")
	apt-get -qq -o APT::Sandbox::User=root download "$image"' "$suite" "$dir.tmp/apt"

cd "$dir.tmp"
dpkg-deb --extract apt/linux-image-*.deb files
mv files/boot/vmlinuz-* vmlinuz
mv "$(find files -maxdepth 3 -type d -name modules)" modules
rm -rf apt files
mv "$dir.tmp" "$dir"
