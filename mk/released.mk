# The checks of this tree against the release whose users it must not break. See docs/testing.md.

RELEASED_COMMIT := d0edeaf07bdfea11ffc936e089661be5d7b6a59b
RELEASED := .tools/released/$(RELEASED_COMMIT)

LINT_TAGS += released
.PHONY: test-released test-released-api test-released-upgrade

test-released: test-released-api test-released-upgrade

# apidiff exits with 0 whatever it finds, and names on stderr each internal package that it leaves out.
test-released-api: export CGO_ENABLED = 0
test-released-api: $(TOOLS)/apidiff $(RELEASED)/go.mod
	@mkdir -p $(TEST_BIN)
	cd $(RELEASED) && $(CURDIR)/$(TOOLS)/apidiff -m -w $(CURDIR)/$(TEST_BIN)/released.api $(MODULE)
	@report=$$($(TOOLS)/apidiff -m -incompatible $(TEST_BIN)/released.api $(MODULE) 2>&1); status=$$?; \
	if printf %s "$$report" | grep -v '^Ignoring internal package ' >&2 || [ $$status != 0 ]; then \
		echo 'The exported Go API must stay compatible with that of $(RELEASED_COMMIT).' >&2; exit 1; \
	fi

test-released-upgrade: need-root test-binaries $(RELEASED)/bin/containerd-shim-sandbox-v2
	SANDBOX_TEST_RELEASED_DIR=$(CURDIR)/$(RELEASED) \
		$(GO) test $(RACE) -tags released -count=1 -parallel $(PARALLEL) -run '^TestReleased' $(TESTFLAGS) ./integration

$(RELEASED)/go.mod:
	@git cat-file -e '$(RELEASED_COMMIT)^{commit}' || { echo 'The released commit $(RELEASED_COMMIT) is not in this checkout: use a git clone, and run git fetch --unshallow if it is shallow.' >&2; exit 1; }
	rm -rf $(@D) $(@D).new
	mkdir -p $(@D).new
	git archive $(RELEASED_COMMIT) | tar -x -C $(@D).new
	mv $(@D).new $(@D)

$(RELEASED)/bin/containerd-shim-sandbox-v2: $(RELEASED)/go.mod
	$(MAKE) -C $(RELEASED) build VERSION=released REVISION=$(RELEASED_COMMIT)

$(TOOLS)/apidiff: tools/apidiff/go.mod tools/apidiff/go.sum | need-go
	CGO_ENABLED=0 $(GO) build -C tools/apidiff -ldflags '-s -w' -o $(CURDIR)/$(TOOLS)/ tool
	@touch $@
