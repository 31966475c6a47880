PREFIX ?= /usr/local
GO ?= go

MODULE := github.com/sandboxshim/sandboxshim
ifndef VERSION
VERSION := $(shell packaging/version.sh)
endif
REVISION ?= $(shell git rev-parse HEAD 2>/dev/null)
STAMP = -X $(MODULE)/internal/build/version.Version=$(VERSION) -X $(MODULE)/internal/build/version.Revision=$(REVISION)
GO_BUILD = CGO_ENABLED=0 $(GO) build -buildvcs=false
# make lint vets. go test would analyse every dependency again, once for each set of build flags.
GO_TEST = $(GO) test -vet=off
# Go 1.26's collector touches both ends of every span, which costs each keeper 70 KiB. Later versions may offer no choice.
KEEPER_EXPERIMENT = $(if $(filter go1.26%,$(shell $(GO) env GOVERSION)),nogreenteagc)
KEEPER_ENV = GOEXPERIMENT=$(KEEPER_EXPERIMENT)

# The keeper comes first, so that a new shim never lacks it during an install.
PROGRAMS := containerd-shim-sandbox-keeper containerd-shim-sandbox-v2 sandboxctl

UNITS := sandbox-proxy.socket sandbox-proxy.service sandbox-recover.service containerd.service.d/sandbox-recover.conf \
	sandbox-recover-docker.service docker.service.d/sandbox-recover.conf
# $(call install_units,PREFIX)
install_units = set -e; for unit in $(UNITS); do install -D -m 644 packaging/systemd/$$unit '$(1)/lib/systemd/system/'$$unit; done
# A reload can take their GPUs from running containers, so it is only for units that have changed.
units_are_installed = (for unit in $(UNITS); do cmp -s packaging/systemd/$$unit '$(DESTDIR)$(PREFIX)/lib/systemd/system/'$$unit || exit 1; done)
reload_systemd = [ -n '$(DESTDIR)' ] || [ ! -d /run/systemd/system ] || [ "$$(id -u)" != 0 ] || systemctl daemon-reload

# Each pass over client-go is slow, so this module does without the race detector, and only golangci-lint vets it.
AGENT := cmd/sandbox-agent

TOOLS := .tools/bin
TEST_BIN := bin/test
CONTAINERD_TOOLS := $(addprefix $(TOOLS)/,containerd ctr containerd-shim-runc-v2)

# RACE= turns the race detector off. TESTFLAGS goes to go test, as in TESTFLAGS='-run Reboot -v'.
RACE ?= -race
TESTFLAGS ?=
# Integration tests mostly wait, so many more than one for each core can run at once.
PARALLEL ?= 8

.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
.PHONY: build install uninstall test test-unit test-integration test-binaries harness controller tools lint demo package-lists clean need-go need-cc need-root

# The shim starts twice for every container, and sooner without gRPC's packages to initialise.
build: need-go
	$(KEEPER_ENV) $(GO_BUILD) -ldflags '-s -w $(STAMP)' -o bin/ ./cmd/containerd-shim-sandbox-keeper
	$(GO_BUILD) -ldflags '-s -w $(STAMP)' -o bin/ ./cmd/sandboxctl
	$(GO_BUILD) -ldflags '-s -w $(STAMP)' -o bin/ -tags no_grpc ./cmd/containerd-shim-sandbox-v2

# A running binary cannot be written to, but it can be renamed over.
install: build
	install -d '$(DESTDIR)$(PREFIX)/bin'
	set -e; for program in $(PROGRAMS); do \
		install -m 755 bin/$$program '$(DESTDIR)$(PREFIX)/bin/'.$$program.new; \
		mv -f '$(DESTDIR)$(PREFIX)/bin/'.$$program.new '$(DESTDIR)$(PREFIX)/bin/'$$program; \
	done
	$(units_are_installed) || { $(call install_units,$(DESTDIR)$(PREFIX)); $(reload_systemd); }

uninstall:
	rm -f $(addprefix '$(DESTDIR)$(PREFIX)/bin/',$(PROGRAMS)) $(addprefix '$(DESTDIR)$(PREFIX)/lib/systemd/system/',$(UNITS))
	$(reload_systemd)

test: need-root test-unit test-integration

test-unit: need-go $(if $(RACE),need-cc)
	$(GO_TEST) $(RACE) $(TESTFLAGS) $$($(GO) list ./... | grep -v '^$(MODULE)/integration')
	cd steady && $(GO_TEST) $(RACE) $(TESTFLAGS) ./...
	cd $(AGENT) && CGO_ENABLED=0 $(GO_TEST) $(TESTFLAGS) ./...

# Suites that need more than containerd and runc carry a build tag, and have their own targets in mk/.
test-integration: need-root test-binaries
	$(GO_TEST) $(RACE) -count=1 -p 1 -parallel $(PARALLEL) -timeout 20m $(TESTFLAGS) ./integration/...

# The product as the integration tests run it: with failpoints, and the server under the race detector.
test-binaries: harness controller $(if $(RACE),need-cc)
	$(KEEPER_ENV) $(GO_BUILD) -tags failpoints -ldflags '$(STAMP)' -o $(TEST_BIN)/ ./cmd/containerd-shim-sandbox-keeper
	$(GO_BUILD) -tags failpoints -ldflags '$(STAMP)' -o $(TEST_BIN)/ ./cmd/sandboxctl
	CGO_ENABLED=$(if $(RACE),1,0) $(GO) build -buildvcs=false $(RACE) -tags failpoints -ldflags '$(STAMP)' -o $(TEST_BIN)/ ./cmd/containerd-shim-sandbox-v2

# All that integration/internal/harness needs, apart from the product.
harness: need-go tools
	$(GO_BUILD) -ldflags '-s -w' -o $(TEST_BIN)/ ./shimtest/internal/...

# A user of package steady, for the tests and the demo.
controller: need-go
	CGO_ENABLED=0 $(GO) build -C integration/controller -buildvcs=false -ldflags '-s -w' -o $(abspath $(TEST_BIN))/ .

tools: $(CONTAINERD_TOOLS) $(TOOLS)/runc

$(CONTAINERD_TOOLS): tools/containerd/go.mod tools/containerd/go.sum | need-go
	CGO_ENABLED=0 $(GO) build -C tools/containerd -tags no_btrfs,no_devmapper,no_zfs -o $(CURDIR)/$@ github.com/containerd/containerd/v2/cmd/$(@F)
	@touch $@

$(TOOLS)/runc: tools/runc/go.mod tools/runc/go.sum | need-go need-cc
	CGO_ENABLED=1 $(GO) build -C tools/runc -o $(CURDIR)/$(TOOLS)/ tool
	@touch $@

$(TOOLS)/golangci-lint: tools/lint/go.mod tools/lint/go.sum | need-go
	CGO_ENABLED=0 $(GO) build -C tools/lint -ldflags '-s -w' -o $(CURDIR)/$(TOOLS)/ tool
	@touch $@

# Files in mk/ add the build tags of their suites to LINT_TAGS.
LINT_TAGS := failpoints
comma := ,
# Without cgo, the dependencies that these compile serve containerd's build and ours too.
lint: export CGO_ENABLED = 0
lint: $(TOOLS)/golangci-lint
	$(GO) vet -tags '$(strip $(LINT_TAGS))' ./...
	$(TOOLS)/golangci-lint run --build-tags $(subst $() ,$(comma),$(strip $(LINT_TAGS))) ./...
	$(GO) vet ./internal/build/failpoint
	set -e; for module in steady integration/controller; do \
		$(GO) vet -C $$module ./...; \
		(cd $$module && $(abspath $(TOOLS))/golangci-lint run ./...); \
	done
	cd $(AGENT) && $(abspath $(TOOLS))/golangci-lint run ./...

demo: need-root build harness controller
	$(GO_BUILD) -o $(TEST_BIN)/ ./integration/demo
	SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin $(TEST_BIN)/demo

APT_INSTALL := DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends
package-lists: need-root
	apt-get -qq update

clean:
	rm -rf bin dist

need-go:
	@command -v $(GO) >/dev/null || { echo 'Go is missing: install it from https://go.dev/dl/ and put it on PATH (sudo resets PATH: try sudo env "PATH=$$PATH" make).' >&2; exit 1; }

need-cc:
	@printf '#include <stdlib.h>\n' | $$($(GO) env CC) -E - >/dev/null 2>&1 || { echo 'runc and the race detector need a C compiler and the C headers: apt-get install gcc libc6-dev, or dnf install gcc.' >&2; exit 1; }

need-root:
	@[ "$$(id -u)" = 0 ] || { echo 'Running containers needs root: sudo env "PATH=$$PATH" make $(MAKECMDGOALS)' >&2; exit 1; }

include $(wildcard mk/*.mk)
