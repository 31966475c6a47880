#!/bin/sh
# Usage: dist.sh DIR ARCH...
#
# Builds the release into DIR: for each architecture a tarball, a .deb and an
# .rpm, one image archive and one Helm chart for them all, and SHA256SUMS.
# `make dist` runs it from the top of the repository, with GO, NFPM, TRIMPATH,
# KEEPER_EXPERIMENT, IMAGE, VERSION, REVISION and SOURCE_DATE_EPOCH set.
# The same source, Go version and variables give the same bytes.
set -eu
umask 022
export LC_ALL=C

out=$1
shift
name=containerd-shim-sandbox
stamp=github.com/sandboxshim/sandboxshim/internal/build/version

VERSION=${VERSION#v}
if ! echo "$VERSION" | grep -Eqx '[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.]+)?(\+[0-9A-Za-z.]+)?'; then
	echo "VERSION is '$VERSION', which cannot name a package: give one like VERSION=1.2.3 or 1.2.3-rc.1" >&2
	exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/out"

build() {
	CGO_ENABLED=0 GOOS=linux GOAMD64=v1 GOARM64=v8.0 GOFLAGS=-mod=readonly \
		"$GO" build -trimpath="$TRIMPATH" -buildvcs=false -o "$STAGE/bin/" \
		-ldflags "-s -w -buildid= -X $stamp.Version=$VERSION -X $stamp.Revision=$REVISION" "$@"
}

# pack DIR TAR_ARGUMENT... writes a tar file to stdout that tells nothing of who made it, or when.
pack() {
	tar --format=ustar --owner=0 --group=0 --numeric-owner --sort=name --mtime="@$SOURCE_DATE_EPOCH" -c -C "$@"
}

layers=
for GOARCH; do
	root=$work/$GOARCH
	STAGE=$root/release
	export GOARCH STAGE
	(export GOEXPERIMENT="$KEEPER_EXPERIMENT" && build ./cmd/$name-keeper)
	build ./cmd/sandboxctl
	build -tags no_grpc ./cmd/$name-v2
	install -D -m 644 LICENSE "$STAGE/share/doc/$name/LICENSE"
	(cd packaging/systemd && find . -type f -exec install -D -m 644 {} "$STAGE/lib/systemd/system/{}" \;)
	find "$STAGE" -exec touch -d "@$SOURCE_DATE_EPOCH" {} +

	# Files only, so that unpacking leaves the modes of PREFIX's directories alone.
	tarball=$work/out/$name-$VERSION-linux-$GOARCH.tar
	(cd "$STAGE" && find bin lib share -type f | sort | pack . -T - >"$tarball")
	gzip -n "$tarball"

	for packager in deb rpm; do
		"$NFPM" package --config packaging/nfpm.yaml --packager $packager --target "$work/out" >/dev/null
	done

	# Only the image has the agent and the installer. As sandboxctl, that runs the real one on the node.
	build ./cmd/sandbox-installer
	(cd cmd/sandbox-agent && build .)
	mkdir "$root/bin"
	ln -s ../release/bin/sandbox-agent "$root/bin/sandbox-agent"
	ln -s ../release/bin/sandbox-installer "$root/bin/sandbox-installer"
	ln -s sandbox-installer "$root/bin/sandboxctl"
	pack "$root" bin release >"$root.tar"
	layers="$layers $GOARCH=$GOARCH.tar"
done
unset GOARCH

# A tag cannot have a plus. The chart makes the same replacement.
CGO_ENABLED=0 "$GO" build -trimpath="$TRIMPATH" -buildvcs=false -o "$work/image" ./packaging/image
# shellcheck disable=SC2086
(cd "$work" && ./image "$IMAGE:$(echo "$VERSION" | tr + _)" "$VERSION" $layers >"out/$name-$VERSION.oci.tar")

cp -RL packaging/chart "$work/$name"
sed -i -E "s/^(version|appVersion): .*/\1: $VERSION/" "$work/$name/Chart.yaml"
sed -i -E "s|^(  repository): .*|\1: $IMAGE|" "$work/$name/values.yaml"
pack "$work" --mode=u=rwX,go=rX "$name" >"$work/chart.tar"
gzip -n <"$work/chart.tar" >"$work/out/$name-$VERSION.tgz"

(cd "$work/out" && sha256sum -- "$name"* >SHA256SUMS)
mkdir -p "$out"
rm -f "$out/$name"[-_]*.tar.gz "$out/$name"[-_]*.deb "$out/$name"[-_]*.rpm "$out/$name"-*.oci.tar "$out/$name"-*.tgz
mv "$work"/out/* "$out"
cat "$out/SHA256SUMS"
