# The release, and the tests of installing it. See docs/install.md.

DIST ?= dist
DIST_ARCHES ?= amd64 arm64
# Without it the release is not reproducible, but shares Go's build cache with make build.
DIST_TRIMPATH ?= true
# The image's name in its archive and in the chart.
IMAGE ?= localhost/containerd-shim-sandbox
# The time of every file in the release.
SOURCE_DATE_EPOCH ?= $(or $(shell git log -1 --format=%ct 2>/dev/null),1)

LINT_TAGS += install
.PHONY: dist installer test-install install-test-packages

dist: need-go $(TOOLS)/nfpm
	GO='$(GO)' NFPM=$(TOOLS)/nfpm TRIMPATH=$(DIST_TRIMPATH) KEEPER_EXPERIMENT=$(KEEPER_EXPERIMENT) \
		IMAGE='$(IMAGE)' VERSION='$(VERSION)' REVISION='$(REVISION)' SOURCE_DATE_EPOCH='$(SOURCE_DATE_EPOCH)' \
		packaging/dist.sh '$(DIST)' $(DIST_ARCHES)

# For the tests. A release has it only in the image.
installer: need-go
	$(GO_BUILD) -ldflags '-s -w $(STAMP)' -o bin/ ./cmd/sandbox-installer

# TESTFLAGS=-short saves compiling everything again with -trimpath, and leaves out the check that needs it.
test-install: need-root harness $(TOOLS)/nfpm
	CGO_ENABLED=0 $(GO_TEST) -tags install -count=1 -timeout 20m $(TESTFLAGS) ./integration/install

$(TOOLS)/nfpm: tools/nfpm/go.mod tools/nfpm/go.sum | need-go
	GO='$(GO)' tools/quick-build.sh build tools/nfpm github.com/goreleaser/nfpm/v2/cmd/nfpm $(CURDIR)/$@

install-test-packages: package-lists
	$(APT_INSTALL) git rpm >/dev/null
