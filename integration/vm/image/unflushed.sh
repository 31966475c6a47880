#!/bin/sh
# Usage: unflushed.sh DIR
#
# Builds into DIR a shim that does not flush exits to the ledger. The power cut
# test must catch it.
set -eu

source=$PWD/internal/ledgerstore/files.go
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sed 's/unix\.Fdatasync/func(int) error { return nil }/' "$source" >"$work/files.go"
if cmp -s "$source" "$work/files.go"; then
	echo "$0: $source no longer calls unix.Fdatasync: make this script take out the flush that replaced it" >&2
	exit 1
fi
printf '{"Replace": {"%s": "%s"}}\n' "$source" "$work/files.go" >"$work/overlay.json"
CGO_ENABLED=0 "$GO" build -buildvcs=false -ldflags '-s -w' -overlay "$work/overlay.json" -o "$1/" ./cmd/containerd-shim-sandbox-v2
