#!/bin/sh
# Tells systemd of the units, and hands the live servers over to the binaries that
# were just installed.
set -u

# dpkg also calls this when it backs out of an upgrade; rpm passes a number.
case ${1-} in abort-*) exit 0 ;; esac

# If this fails, the next boot reads them.
[ ! -d /run/systemd/system ] || systemctl daemon-reload

# Prints the containerd address of each server that root started from this
# package. The command lines of other users, and of processes in containers, are
# not to be acted on as root.
server_addresses() {
	for process in /proc/[0-9]*; do
		read -r name <"$process/comm" || continue
		[ "$name" = containerd-shim ] || continue
		grep -q '^Uid:[[:space:]]*0[[:space:]]' "$process/status" || continue
		[ "$process/root" -ef / ] || continue
		tr '\0' '\n' <"$process/cmdline" | awk '
			NR == 1 && $0 != "/usr/bin/containerd-shim-sandbox-v2" && $0 != "/bin/containerd-shim-sandbox-v2" { exit }
			previous == "-address" { address = $0 }
			{ previous = $0 }
			END { if (previous == "serve") print address }'
	done 2>/dev/null | sort -u
}

server_addresses | while IFS= read -r address; do
	# A refused upgrade leaves the old server serving, which is no reason to
	# leave the package half configured.
	/usr/bin/sandboxctl --address "$address" upgrade </dev/null ||
		echo "containerd-shim-sandbox: the old server for $address goes on serving; to try again: sandboxctl --address $address upgrade" >&2
done
