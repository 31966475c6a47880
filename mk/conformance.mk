# containerd's client tests and critest, run against the release build. See docs/testing.md.

# As in CONFORMANCE='-focus Streaming critest'.
CONFORMANCE ?=
CONFORMANCE_TOOLS := $(addprefix $(TOOLS)/,runc-seccomp client.test runc-fp critest)
CONFORMANCE_MODULE := tools/conformance/go.mod tools/conformance/go.sum

.PHONY: conformance conformance-binaries conformance-programs

conformance: need-root conformance-binaries
	@$(COMPAT_ENV) $(TEST_BIN)/conformance $(CONFORMANCE)

conformance-programs: $(CONFORMANCE_TOOLS)

conformance-binaries: build harness conformance-programs
	$(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./integration/conformance ./integration/conformance/guest

$(TOOLS)/client.test: $(CONFORMANCE_MODULE) | need-go
	$(QUICK_BUILD) test tools/conformance github.com/containerd/containerd/v2/integration/client $(CURDIR)/$@ no_btrfs,no_devmapper,no_zfs

$(TOOLS)/runc-fp: $(CONFORMANCE_MODULE) | need-go
	$(QUICK_BUILD) build tools/conformance github.com/containerd/containerd/v2/integration/failpoint/cmd/runc-fp $(CURDIR)/$@

$(TOOLS)/critest: $(CONFORMANCE_MODULE) | need-go
	$(QUICK_BUILD) test tools/conformance sigs.k8s.io/cri-tools/cmd/critest $(CURDIR)/$@
