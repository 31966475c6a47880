# The long run of the storm of restarts, against the release build. See docs/testing.md.

# More flags, as in STORM='-storm.rounds 1 -storm.containerd 1.7 -storm.seed 7'.
STORM ?=

.PHONY: storm

storm: need-root build harness $(TOOLS)/containerd-1.7 $(TOOLS)/containerd-2.0
	SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin CGO_ENABLED=0 $(GO_TEST) -count=1 -v -timeout 0 -run '^TestStorm$$' ./integration \
		-storm.containerd 2.4,2.0,1.7 -storm.rounds 30 -storm.containers 336 -storm.restarts 50 -storm.strict $(STORM)
