#!/bin/sh
# Usage: suite.sh DIR STAMP
#
# Makes DIR a checkout in which the integration tests run without Go: each
# package has its tests compiled beside it, as suite.test. The race detector is
# off, since it is too slow under emulation.
set -eu
export CGO_ENABLED=0

dir=$1 stamp=$2
mkdir -p "$dir/.tools"
git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -T - -cf - | tar -C "$dir" -xf -
cp -R .tools/bin "$dir/.tools/" --link

"$GO" build -buildvcs=false -tags failpoints -ldflags "-s -w $stamp" -o "$dir/bin/test/" \
	./cmd/... ./shimtest/internal/...
"$GO" build -C integration/controller -buildvcs=false -ldflags '-s -w' -o "$(realpath "$dir")/bin/test/" .
# The test of the examples compiles them, which the guest cannot.
packages=$("$GO" list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}' ./integration/... | grep -v '/integration/examples$')
printf '%s\n' "$packages" | while IFS= read -r package; do
	"$GO" test -c -vet=off -ldflags '-s -w' -o "$dir/${package#"$(pwd -P)"/}/suite.test" "$package"
done
