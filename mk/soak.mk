# The long run of the chaos test, against the release build. See docs/performance.md.

SOAK_LIFECYCLES ?= 10000
SOAK_KILLS ?= 550
SOAK_WORKERS ?= 20
# More flags, as in SOAK='-chaos.seed 7'.
SOAK ?=

.PHONY: soak

soak: need-root build harness
	SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin CGO_ENABLED=0 $(GO_TEST) -count=1 -v -timeout 0 -run TestChaos ./integration/chaos \
		-chaos.lifecycles $(SOAK_LIFECYCLES) -chaos.kills $(SOAK_KILLS) -chaos.workers $(SOAK_WORKERS) -chaos.strict $(SOAK)
