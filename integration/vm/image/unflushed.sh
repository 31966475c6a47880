#!/bin/sh
# Usage: unflushed.sh DIR
#
# Builds into DIR a shim that does not flush exits to the ledger. The power cut
# test must catch it.
set -eu

source=$PWD/internal/ledger/ledgerstore/store.go
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sed '/"ledger\.flush"/s/syncData(file)/nil/' "$source" >"$work/store.go"
if cmp -s "$source" "$work/store.go"; then
	echo "$0: $source has changed: make this script take out the flush of an exit again" >&2
	exit 1
fi
printf '{"Replace": {"%s": "%s"}}\n' "$source" "$work/store.go" >"$work/overlay.json"
CGO_ENABLED=0 "$GO" build -buildvcs=false -ldflags '-s -w' -overlay "$work/overlay.json" -o "$1/" ./cmd/containerd-shim-sandbox-v2
