# The checks of this tree against the releases whose users it must not break. See docs/testing.md.

FIRST_RELEASE := d0edeaf07bdfea11ffc936e089661be5d7b6a59b
LATEST_RELEASE := 3b9055f8b6e956f3c0b96e2998609aabc55691d4
RELEASES := $(FIRST_RELEASE) $(LATEST_RELEASE)
RELEASED := .tools/released
RELEASED_SHIMS := $(RELEASES:%=$(RELEASED)/%/bin/containerd-shim-sandbox-v2)
# The directories of the packages that the docs show to users.
PUBLIC_PACKAGES := ledger reattach steady

LINT_TAGS += released
.PHONY: test-released test-released-api test-released-upgrade released-programs released-installer
.SECONDARY: $(RELEASES:%=$(RELEASED)/%/go.mod) $(RELEASED_SHIMS)

test-released: test-released-api test-released-upgrade

released-programs: $(TOOLS)/apidiff $(RELEASED_SHIMS)

# test-compat moves the nodes of this release's installer over. The test names the commit too.
released-installer: $(RELEASED)/3b9055f8b6e956f3c0b96e2998609aabc55691d4/bin/sandbox-installer

$(RELEASED)/%/bin/sandbox-installer: $(RELEASED)/%/bin/containerd-shim-sandbox-v2
	$(MAKE) -C $(RELEASED)/$* installer VERSION=released REVISION=$*

# apidiff exits with 0 whatever it finds. It takes a type that has moved behind an alias
# for another type, so released-moves.txt lists those lines until the next release.
# ledger/record_test.go checks what is behind the aliases.
test-released-api: export CGO_ENABLED = 0
test-released-api: $(TOOLS)/apidiff $(RELEASED)/$(LATEST_RELEASE)/go.mod
	@mkdir -p $(TEST_BIN)
	@set -e; for package in $(PUBLIC_PACKAGES); do \
		(cd $(RELEASED)/$(LATEST_RELEASE)/$$package && $(CURDIR)/$(TOOLS)/apidiff -w $(CURDIR)/$(TEST_BIN)/released.api .); \
		report=$$(cd $$package && $(CURDIR)/$(TOOLS)/apidiff -incompatible $(CURDIR)/$(TEST_BIN)/released.api .); \
		report=$$(printf '%s' "$$report" | grep -vxFf mk/released-moves.txt || true); \
		[ -z "$$report" ] || { printf '%s\n' "$$report" "Package $$package must stay compatible with that of $(LATEST_RELEASE)." >&2; exit 1; }; \
	done

# $(call test_release,COMMIT,PATTERN)
test_release = SANDBOX_TEST_RELEASED_DIR=$(CURDIR)/$(RELEASED)/$(1) \
	$(GO_TEST) $(RACE) -tags released -count=1 -parallel $(PARALLEL) -run '$(2)' $(TESTFLAGS) ./integration

test-released-upgrade: need-root test-binaries $(RELEASED_SHIMS)
	$(call test_release,$(FIRST_RELEASE),^Test(First)?Released)
	$(call test_release,$(LATEST_RELEASE),^Test(Latest)?Released)

$(RELEASED)/%/go.mod:
	@git cat-file -e '$*^{commit}' || { echo 'The released commit $* is not in this checkout: use a git clone, and run git fetch --unshallow if it is shallow.' >&2; exit 1; }
	rm -rf $(@D) $(@D).new
	mkdir -p $(@D).new
	git archive $* | tar -x -C $(@D).new
	mv $(@D).new $(@D)

$(RELEASED)/%/bin/containerd-shim-sandbox-v2: $(RELEASED)/%/go.mod
	$(MAKE) -C $(RELEASED)/$* build VERSION=released REVISION=$*

# The chart and the image, with the version that a build had then.
test-chart: $(RELEASED)/$(LATEST_RELEASE)/dist/SHA256SUMS
test-chart: export SANDBOX_TEST_RELEASED_DIR = $(CURDIR)/$(RELEASED)/$(LATEST_RELEASE)
$(RELEASED)/%/dist/SHA256SUMS: $(RELEASED)/%/go.mod | $(TOOLS)/nfpm
	$(MAKE) -C $(RELEASED)/$* dist VERSION=0.0.0+unknown REVISION=$* DIST_ARCHES=$$($(GO) env GOARCH) DIST_TRIMPATH=false \
		TOOLS=$(abspath $(TOOLS)) --assume-old=$(abspath $(TOOLS))/nfpm

$(TOOLS)/apidiff: tools/apidiff/go.mod tools/apidiff/go.sum | need-go
	CGO_ENABLED=0 $(GO) build -C tools/apidiff -ldflags '-s -w' -o $(CURDIR)/$(TOOLS)/ tool
	@touch $@
