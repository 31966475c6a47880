#!/bin/sh
# Keeps the text of the units that are about to be replaced, for postinstall.sh to compare.
[ -d /run/systemd/system ] || exit 0
cat /usr/lib/systemd/system/sandbox-* /usr/lib/systemd/system/*.service.d/sandbox-* >/run/containerd-shim-sandbox.units 2>/dev/null
exit 0
