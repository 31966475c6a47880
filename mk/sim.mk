# The long run of the simulation, and the test of its checks. See docs/testing.md.

LIFECYCLES ?= 1000000
SEED ?= 1
# MUTANTS is a regular expression for the first lines of the mutants to try.
MUTANTS ?=

.PHONY: sim mutants

sim: need-go
	CGO_ENABLED=0 $(GO) test -count=1 -cpu 1 -v -timeout 0 -run TestSimulation ./task/internal/sim \
		-sim.lifecycles $(LIFECYCLES) -sim.seed $(SEED)

mutants: need-go
	CGO_ENABLED=0 $(GO) run ./task/internal/sim/mutants -run '$(value MUTANTS)'
