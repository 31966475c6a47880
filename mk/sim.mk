# The long run of the simulation. See docs/testing.md.

LIFECYCLES ?= 1000000
SEED ?= 1

.PHONY: sim

sim: need-go
	CGO_ENABLED=0 $(GO) test -count=1 -cpu 1 -v -timeout 0 -run TestSimulation ./task/internal/sim \
		-sim.lifecycles $(LIFECYCLES) -sim.seed $(SEED)
