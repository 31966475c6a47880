#!/bin/sh
# Runs a command on a hybrid host as if that had only cgroup v2, in a cgroup and namespaces of its own.
# The controllers stay with cgroup v1, so containers get no limits.
set -eu

cgroup=$(mktemp -d /sys/fs/cgroup/unified/sandbox-bench-XXXXXX)
trap 'rmdir "$cgroup"' EXIT
# shellcheck disable=SC2016 # The inner shells expand these.
sh -ec 'echo $$ >"$0/cgroup.procs"; exec "$@"' "$cgroup" \
	unshare --mount --cgroup sh -ec 'mount --bind "$0" /sys/fs/cgroup; exec "$@"' "$cgroup" "$@"
