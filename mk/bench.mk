# Benchmarks of the release build. See docs/performance.md.

# Flags, as in BENCH='-figures lifecycle,kill -samples 20'. BENCH=-help lists them.
BENCH ?=

.PHONY: bench bench-scale

bench: need-root build harness
	$(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./integration/bench
	$(KEEPER_ENV) $(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./integration/bench/collector
	@SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin $(TEST_BIN)/bench $(BENCH)

bench-scale: need-root build harness
	$(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./integration/scale
	@SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin $(TEST_BIN)/scale $(BENCH)
