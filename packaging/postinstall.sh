#!/bin/sh
# Tells systemd of the units, and hands the live servers over to the binaries that
# were just installed.
set -u

# dpkg also calls this when it backs out of an upgrade; rpm passes a number.
case ${1-} in abort-*) exit 0 ;; esac

# A reload can take their GPUs from running containers, so it is only for units that have changed.
# If it fails, the next boot reads them.
if [ -d /run/systemd/system ]; then
	former=/run/containerd-shim-sandbox.units
	[ "$(cat /usr/lib/systemd/system/sandbox-* /usr/lib/systemd/system/*.service.d/sandbox-*)" = "$(cat $former 2>/dev/null)" ] || systemctl daemon-reload
	rm -f $former
fi

# Prints the containerd address of each server that root started from this
# package. The command lines of other users, and of processes in containers, are
# not to be acted on as root.
server_addresses() {
	for process in /proc/[0-9]*; do
		read -r name <"$process/comm" || continue
		[ "$name" = containerd-shim ] || continue
		grep -q '^Uid:[[:space:]]*0[[:space:]]' "$process/status" || continue
		[ "$process/root" -ef / ] || continue
		# The server may have been started through a link, such as one with the stock shim's name.
		[ "$(tr '\0' '\n' <"$process/cmdline" | head -n 1)" -ef /usr/bin/containerd-shim-sandbox-v2 ] || continue
		tr '\0' '\n' <"$process/cmdline" | awk '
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
