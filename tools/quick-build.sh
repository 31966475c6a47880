#!/bin/sh
# usage: quick-build.sh build|test MODULE_DIR PACKAGE OUTPUT [TAGS]
#
# Builds a third-party program, or a package's test binary, in as little time as it can. Packages
# that tools/containerd also uses keep their flags, and so come from Go's build cache. The others are
# compiled without optimisation or debug information, which these programs do not need.
set -eu
verb=$1 module=$2 package=$3 output=$4 tags=${5-}
go=${GO:-go}
export CGO_ENABLED=0

list='{{if not .Standard}}{{.Dir}} {{.ImportPath}}{{end}}'
shared=$("$go" list -C "$(dirname "$0")/containerd" -tags no_btrfs,no_devmapper,no_zfs -deps -f "$list" tool)
if [ "$verb" = test ]; then
	needed=$("$go" list -C "$module" -tags "$tags" -deps -test -f "$list" "$package")
	set -- -c -vet=off
else
	needed=$("$go" list -C "$module" -tags "$tags" -deps -f "$list" "$package")
	set -- -buildvcs=false
fi
for unshared in $(printf '%s\n' "$needed" | grep -vxF "$shared" | sed 's/ \[.*//; s/.* //'); do
	set -- "$@" "-gcflags=$unshared=-N -l -dwarf=false"
done
"$go" "$verb" -C "$module" -tags "$tags" -ldflags '-s -w' -o "$output" "$@" "$package"
touch "$output"
