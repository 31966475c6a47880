# Any number of sequences of the differential test, against the release build. See docs/testing.md.

SEED ?= 1
SEQUENCES ?= 2000
# More flags, as in DIFFERENTIAL='-differential.print -differential.workers 8'.
DIFFERENTIAL ?=

# Docker cuts off output that is 2 s behind an exit, so too many nodes at once make either shim lose some.
CLIENTS_PARALLEL ?= 4

.PHONY: differential differential-clients

differential: need-root build harness
	SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin CGO_ENABLED=0 $(GO_TEST) -count=1 -v -timeout 0 ./integration/differential \
		-differential.seed $(SEED) -differential.sequences $(SEQUENCES) $(DIFFERENTIAL)

# The whole table of commands through ctr, nerdctl, Docker and crictl. test-compat runs a part of it.
differential-clients: need-root compat-binaries
	$(COMPAT_ENV) CGO_ENABLED=0 $(GO_TEST) -tags compat -count=1 -v -parallel $(CLIENTS_PARALLEL) -timeout 0 ./integration/compat \
		-run '^TestClients' -clients.all $(TESTFLAGS)
