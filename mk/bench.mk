# Benchmarks of the release build. See docs/performance.md.

# Flags, as in BENCH='-figures lifecycle,kill -samples 20'. BENCH=-help lists them.
BENCH ?=

.PHONY: bench bench-v2 bench-scale

# For a hybrid host. On one with only cgroup v2, make bench is the same.
bench-v2: BENCH_COMMAND = integration/bench/unified.sh $(TEST_BIN)/bench -figures lifecycle,kill,exec,probe,state
bench: BENCH_COMMAND = $(TEST_BIN)/bench

bench bench-v2: need-root build harness
	$(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./integration/bench
	$(KEEPER_ENV) $(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./integration/bench/collector
	@SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin $(BENCH_COMMAND) $(BENCH)

bench-scale: need-root build harness
	$(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./integration/scale
	@SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin $(TEST_BIN)/scale $(BENCH)
