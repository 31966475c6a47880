name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
      # cosign signs as this workflow.
      id-token: write
    env:
      REGISTRY: ghcr.io/${{ github.repository_owner }}
    steps:
      - uses: actions/checkout@v5
        with:
          # The version comes from the tags.
          fetch-depth: 0
      - uses: actions/setup-go@v6
        with:
          go-version-file: tools/containerd/go.mod
          cache: false
      - uses: mamba-org/setup-micromamba@v2
      # skopeo, Helm and cosign all read Docker's credentials.
      - run: echo "$TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
        env:
          TOKEN: ${{ github.token }}
      - run: make publish REGISTRY="${REGISTRY,,}" VERSION="${GITHUB_REF_NAME#v}"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See [the changelog]($CHANGELOG)." dist/*
        env:
          GH_TOKEN: ${{ github.token }}
          CHANGELOG: ${{ github.server_url }}/${{ github.repository }}/blob/${{ github.ref_name }}/CHANGELOG.md
