#!/bin/sh
# Prints the version of this source tree. Package version gives the same to a plain `go install`.
#
# A commit with the tag vX.Y.Z is X.Y.Z. Any other is NEXT-dev.TIME.N.gHASH, which Helm, dpkg and
# rpm sort before NEXT. N orders the commits of one second, of which a rebase makes many.
set -eu
cd "$(dirname "$0")/.."

next=$(tr -cd 0-9. <internal/build/version/VERSION)
earlier=0 edits=
# git archive fills these in.
# shellcheck disable=SC2016
time='$Format:%ct$' hash='$Format:%H$' described='$Format:%(describe:tags,match=v[0-9]*,exclude=*-*)$'
if [ -e .git ]; then
	time=$(git log -1 --no-show-signature --format=%ct) hash=$(git rev-parse HEAD)
	described=$(git describe --tags --match 'v[0-9]*' --exclude '*-*' 2>/dev/null) || true
	earlier=$(($(git rev-list --count --max-age="$time" HEAD) - 1))
	git diff --quiet HEAD || edits=.dirty$(git diff --no-ext-diff --binary HEAD | cksum | cut -d ' ' -f 1)
fi
case $time in *Format*)
	echo "$next-dev"
	exit
	;;
esac

released=${described#v}
released=${released%%-*}
if [ "$described$edits" = "v$released" ]; then
	echo "$released"
	exit
fi
# The commits after a release sort after it, even before the file has moved on.
[ -z "$released" ] || next=$(printf '%s\n' "$next" "${released%.*}.$((${released##*.} + 1))" | sort -V | tail -n 1)
printf '%s-dev.%s.%d.g%.12s%s\n' "$next" "$(date -u -d "@$time" +%Y%m%d%H%M%S)" "$earlier" "$hash" "$edits"
