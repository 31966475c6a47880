# The tests with nerdctl, crictl, Docker and older containerds. See docs/testing.md.

QUICK_BUILD = GO='$(GO)' tools/quick-build.sh
COMPAT_TOOLS := $(addprefix $(TOOLS)/,runc-seccomp nerdctl crictl containerd-1.7 ctr-1.7 containerd-2.0 dockerd-26 dockerd-29 nvidia-ctk)
OLD_CONTAINERD_TAGS := no_aufs,no_btrfs,no_devmapper,no_tracing,no_zfs

COMPAT_ENV = SANDBOX_TEST_SHIM_DIR=$(CURDIR)/bin SANDBOX_TEST_OCI_RUNTIME=$(or $(SANDBOX_TEST_OCI_RUNTIME),runc-seccomp)

LINT_TAGS += compat
.PHONY: test-compat compat-binaries compat-packages

test-compat: need-root compat-binaries
	$(COMPAT_ENV) CGO_ENABLED=0 $(GO_TEST) -tags compat -count=1 -parallel $(PARALLEL) -timeout 20m $(TESTFLAGS) ./integration/compat

compat-binaries: build installer released-installer harness $(COMPAT_TOOLS)

# What test-compat, conformance and the kubelet need beyond make test.
compat-packages: package-lists
	$(APT_INSTALL) \
		busybox-static containernetworking-plugins debian-archive-keyring iproute2 iptables libseccomp-dev lsof mmdebstrap pkg-config procps xfsprogs >/dev/null

# nerdctl and critest use seccomp profiles. The plain runc does without, so that make test needs no C library.
$(TOOLS)/runc-seccomp: tools/runc/go.mod tools/runc/go.sum | need-go need-cc
	@pkg-config --exists libseccomp || { echo 'libseccomp or pkg-config is missing: on Debian or Ubuntu, run make compat-packages.' >&2; exit 1; }
	CGO_ENABLED=1 $(GO) build -C tools/runc -tags seccomp -ldflags '-s -w' -o $(CURDIR)/$@ github.com/opencontainers/runc
	@touch $@

$(TOOLS)/nerdctl: tools/nerdctl/go.mod tools/nerdctl/go.sum | need-go
	$(QUICK_BUILD) build tools/nerdctl github.com/containerd/nerdctl/v2/cmd/nerdctl $(CURDIR)/$@ no_ipfs

$(TOOLS)/crictl: tools/conformance/go.mod tools/conformance/go.sum | need-go
	$(QUICK_BUILD) build tools/conformance sigs.k8s.io/cri-tools/cmd/crictl $(CURDIR)/$@

$(TOOLS)/containerd-1.7: tools/containerd-1.7/go.mod tools/containerd-1.7/go.sum | need-go
	$(QUICK_BUILD) build tools/containerd-1.7 github.com/containerd/containerd/cmd/containerd $(CURDIR)/$@ $(OLD_CONTAINERD_TAGS)

$(TOOLS)/ctr-1.7: tools/containerd-1.7/go.mod tools/containerd-1.7/go.sum | need-go
	$(QUICK_BUILD) build tools/containerd-1.7 github.com/containerd/containerd/cmd/ctr $(CURDIR)/$@ $(OLD_CONTAINERD_TAGS)

$(TOOLS)/containerd-2.0: tools/containerd-2.0/go.mod tools/containerd-2.0/go.sum | need-go
	$(QUICK_BUILD) build tools/containerd-2.0 github.com/containerd/containerd/v2/cmd/containerd $(CURDIR)/$@ $(OLD_CONTAINERD_TAGS)

# It calls into NVIDIA's driver, so it needs cgo. Editing containerd's configuration takes no driver.
$(TOOLS)/nvidia-ctk: tools/nvidia-ctk/go.mod tools/nvidia-ctk/go.sum | need-go need-cc
	CGO_ENABLED=1 CGO_CFLAGS=-w $(GO) build -C tools/nvidia-ctk -ldflags '-s -w' -o $(CURDIR)/$(TOOLS)/ tool
	@touch $@

# This brings the client too, which serves both daemons.
$(TOOLS)/dockerd-26: tools/debian-docker.sh | need-root
	$< $(@D)

$(TOOLS)/dockerd-29: tools/docker/go.mod tools/docker/go.sum | need-go
	$(QUICK_BUILD) build tools/docker github.com/moby/moby/v2/cmd/dockerd $(CURDIR)/$@ exclude_graphdriver_btrfs,exclude_graphdriver_zfs,no_btrfs,no_zfs
