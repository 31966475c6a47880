# The release, and the tests of installing it. See docs/install.md.

DIST ?= dist
DIST_ARCHES ?= amd64 arm64
# The time of every file in the release.
SOURCE_DATE_EPOCH ?= $(or $(shell git log -1 --format=%ct 2>/dev/null),1)

LINT_TAGS += install
.PHONY: dist test-install install-test-packages

dist: need-go $(TOOLS)/nfpm
	GO='$(GO)' NFPM=$(TOOLS)/nfpm VERSION='$(VERSION)' REVISION='$(REVISION)' SOURCE_DATE_EPOCH='$(SOURCE_DATE_EPOCH)' \
		packaging/dist.sh '$(DIST)' $(DIST_ARCHES)

test-install: need-root harness $(TOOLS)/nfpm
	CGO_ENABLED=0 $(GO) test -tags install -count=1 -timeout 20m $(TESTFLAGS) ./integration/install

$(TOOLS)/nfpm: tools/nfpm/go.mod tools/nfpm/go.sum | need-go
	CGO_ENABLED=0 $(GO) build -C tools/nfpm -o $(CURDIR)/$(TOOLS)/ tool
	@touch $@

install-test-packages: need-root
	apt-get -qq update
	DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends git rpm >/dev/null
