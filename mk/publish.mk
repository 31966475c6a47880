# Publishing a release, and its rehearsal. See docs/install.md.

RELEASE_TOOLS := .tools/release
with_release_tools = PATH='$(abspath $(RELEASE_TOOLS))/bin:$(abspath $(TOOLS))':"$$PATH"

LINT_TAGS += publish
.PHONY: publish test-release

publish: $(RELEASE_TOOLS)/bin/cosign $(TOOLS)/helm
	$(if $(REGISTRY),,$(error Name the registry, as in REGISTRY=registry.example.com/team))
	$(MAKE) dist IMAGE='$(REGISTRY)/containerd-shim-sandbox'
	$(with_release_tools) packaging/publish.sh '$(DIST)' '$(REGISTRY)' '$(VERSION)'

test-release: need-root harness $(RELEASE_TOOLS)/bin/cosign $(TOOLS)/helm $(TOOLS)/nfpm
	$(with_release_tools) actionlint .github/workflows/*.yml
	$(with_release_tools) shellcheck packaging/dist.sh packaging/publish.sh packaging/version.sh
	$(with_release_tools) CGO_ENABLED=0 $(GO_TEST) -tags install,publish -count=1 -timeout 20m -run '^TestPublish' $(TESTFLAGS) ./integration/install

# crane is the tests' registry.
$(RELEASE_TOOLS)/bin/cosign:
	micromamba create --yes --quiet --prefix $(abspath $(RELEASE_TOOLS)) --override-channels --channel conda-forge \
		actionlint=1.7.12 cosign=3.0.4 crane=0.21.6 shellcheck=0.11.0 skopeo=1.22.0 syft=1.44.0
