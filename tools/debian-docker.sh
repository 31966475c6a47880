#!/bin/sh
# Usage: debian-docker.sh DIR
#
# Unpacks Docker 26 from Debian 13 into DIR, as dockerd-26 and its client, docker.
# Both need glibc 2.34. Nothing is installed on the machine.
set -eu

command -v mmdebstrap >/dev/null || { echo 'mmdebstrap is missing: on Debian or Ubuntu, run make compat-packages.' >&2; exit 1; }
mkdir -p "$1"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# mmdebstrap lends its apt set-up for the suite; the dependencies are not needed.
# shellcheck disable=SC2016
mmdebstrap --quiet --variant=extract --extract-hook='
	export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
	cd "$1"
	apt-get -qq -o APT::Sandbox::User=root download docker.io docker-cli' trixie "$work/apt"

for package in "$work"/apt/docker*.deb; do
	dpkg-deb --extract "$package" "$work/files"
done
install "$work/files/usr/bin/docker" "$1/docker"
install "$work/files/usr/sbin/dockerd" "$1/dockerd-26"
