# The benchmarks of the proxy and of package steady. See docs/performance.md.

.PHONY: bench-waiting

bench-waiting: export SANDBOX_TEST_SHIM_DIR = $(CURDIR)/bin
bench-waiting: export CGO_ENABLED = 0
bench-waiting: need-root build harness controller
	$(GO_TEST) -run '^$$' -bench Proxy -benchtime 5000x ./integration/waiting
	$(GO_TEST) -run '^$$' -bench SteadyReturn -benchtime 10x ./integration/waiting
