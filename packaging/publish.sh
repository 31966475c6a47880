#!/bin/sh
# Usage: publish.sh DIR REGISTRY VERSION
#
# Publishes what `make dist IMAGE=REGISTRY/containerd-shim-sandbox` has put in DIR. It pushes and signs
# the image and the chart, adds the SBOMs and a signature of SHA256SUMS to DIR, and pushes the tag of
# the steady module to origin. It can be run again after a failure.
#
# The tools must be logged in to REGISTRY. Without COSIGN_FLAGS, cosign signs as the CI job that runs it.
set -eu
export LC_ALL=C SYFT_CHECK_FOR_APP_UPDATE=false

dir=$1 registry=$2 version=$3
name=containerd-shim-sandbox
image=$registry/$name
chart=$name-$version.tgz

refuse() {
	echo "Nothing is published: $*" >&2
	exit 1
}

next=$(tr -cd 0-9. <internal/build/version/VERSION)
[ "$version" = "$next" ] || refuse "the version is $version, but internal/build/version/VERSION says $next."
[ "$(packaging/version.sh)" = "$version" ] || refuse "this is not a clean checkout of the tag v$version."
tar -xzOf "$dir/$chart" "$name/values.yaml" | grep -qxF "  repository: $image" || refuse "$dir was not built with IMAGE=$image."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(
	cd "$dir"
	sha256sum --check --quiet SHA256SUMS

	# The packages hold the tarball's programs. The image has the installer too.
	for tarball in "$name-$version"-linux-*.tar.gz; do
		arch=${tarball##*-}
		arch=${arch%%.*}
		skopeo --insecure-policy --override-arch "$arch" copy --quiet "oci-archive:$name-$version.oci.tar" "oci:$work/$arch"
		syft scan --quiet "file:$tarball" --source-name $name --source-version "$version" -o "spdx-json=$name-$version-linux-$arch.spdx.json"
		syft scan --quiet "oci-dir:$work/$arch" --source-name "$image" --source-version "$version" -o "spdx-json=$name-$version-image-$arch.spdx.json"
	done
	sha256sum -- "$name"* >SHA256SUMS

	skopeo --insecure-policy copy --quiet --all --preserve-digests --digestfile "$work/digest" "oci-archive:$name-$version.oci.tar" "docker://$image:$version"
	helm push "$chart" "oci://$registry/charts"
	chart_digest=$(skopeo inspect --raw "docker://$registry/charts/$name:$version" >"$work/manifest" && skopeo manifest-digest "$work/manifest")

	# shellcheck disable=SC2086
	set -- --yes ${COSIGN_FLAGS-}
	cosign sign "$@" "$image@$(cat "$work/digest")"
	cosign sign "$@" "$registry/charts/$name@$chart_digest"
	cosign sign-blob "$@" --bundle SHA256SUMS.sigstore.json SHA256SUMS
)

# Go's module proxy never forgets a tag, so this comes last.
git push --quiet origin "HEAD:refs/tags/steady/v$version"
