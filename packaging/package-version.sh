#!/bin/sh
# Usage: package-version.sh VERSION
#
# Turns what `git describe` prints into a semantic version that dpkg and rpm put
# in the right order. As it stands, v1.2.3-4-gabc would be a pre-release of
# 1.2.3, although it comes four commits later.
set -eu

version=$(printf '%s\n' "$1" | sed -E '
	s/^v//
	s/-([0-9]+)-(g[0-9a-f]+)(-dirty)?$/+\1.\2\3/
	s/(\+.*)-dirty$/\1.dirty/
	s/-dirty$/+0.dirty/')

if ! printf '%s\n' "$version" | grep -Eqx '[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.]+)?(\+[0-9A-Za-z.]+)?'; then
	echo "VERSION is '$1', which cannot name a package: give one like VERSION=v1.2.3 or v1.2.3-rc.1" >&2
	exit 1
fi
printf '%s\n' "$version"
