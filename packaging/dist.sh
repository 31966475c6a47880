#!/bin/sh
# Usage: dist.sh DIR ARCH...
#
# Builds the release into DIR: for each architecture a tarball, a .deb and an
# .rpm, and SHA256SUMS for them all. `make dist` runs it from the top of the
# repository, with GO, NFPM, TRIMPATH, KEEPER_EXPERIMENT, VERSION, REVISION and
# SOURCE_DATE_EPOCH set.
# The same source, Go version and variables give the same bytes.
set -eu
umask 022
export LC_ALL=C

out=$1
shift
name=containerd-shim-sandbox
stamp=github.com/sandboxshim/sandboxshim/internal/version

PACKAGE_VERSION=$(packaging/package-version.sh "$VERSION")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/out"

build() {
	CGO_ENABLED=0 GOOS=linux GOAMD64=v1 GOARM64=v8.0 GOFLAGS=-mod=readonly \
		"$GO" build -trimpath="$TRIMPATH" -buildvcs=false -o "$STAGE/bin/" \
		-ldflags "-s -w -buildid= -X $stamp.Version=$VERSION -X $stamp.Revision=$REVISION" "$@"
}

for GOARCH; do
	STAGE=$work/$GOARCH
	export GOARCH STAGE PACKAGE_VERSION
	(export GOEXPERIMENT="$KEEPER_EXPERIMENT" && build ./cmd/$name-keeper)
	build ./cmd/sandboxctl
	build -tags no_grpc ./cmd/$name-v2
	install -D -m 644 LICENSE "$STAGE/share/doc/$name/LICENSE"
	(cd packaging/systemd && find . -type f -exec install -D -m 644 {} "$STAGE/lib/systemd/system/{}" \;)
	find "$STAGE" -exec touch -d "@$SOURCE_DATE_EPOCH" {} +

	# Files only, so that unpacking leaves the modes of PREFIX's directories alone.
	tarball=$work/out/$name-$PACKAGE_VERSION-linux-$GOARCH.tar
	(cd "$STAGE" && find bin lib share -type f | sort | tar --format=ustar --owner=0 --group=0 --numeric-owner -cf "$tarball" -T -)
	gzip -n "$tarball"

	for packager in deb rpm; do
		"$NFPM" package --config packaging/nfpm.yaml --packager $packager --target "$work/out" >/dev/null
	done
done

(cd "$work/out" && sha256sum -- "$name"* >SHA256SUMS)
mkdir -p "$out"
rm -f "$out/$name"[-_]*.tar.gz "$out/$name"[-_]*.deb "$out/$name"[-_]*.rpm
mv "$work"/out/* "$out"
cat "$out/SHA256SUMS"
