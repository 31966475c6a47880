# The tests under a real kubelet. See docs/testing.md.

KUBERNETES_VERSION := 1.34.3
HELM_VERSION := 4.2.0
KUBERNETES_PREFIX := .tools/kubernetes
# A folder with etcd, kube-apiserver, kube-controller-manager, kube-scheduler, kubelet and kubectl. By default they come from conda-forge.
KUBERNETES_DIR ?= $(KUBERNETES_PREFIX)/bin

LINT_TAGS += kubernetes
.PHONY: test-kubernetes bench-node test-chart test-vm-kubelet kubernetes-programs chart-releases

kubernetes_test = $(COMPAT_ENV) SANDBOX_TEST_KUBERNETES_DIR=$(abspath $(KUBERNETES_DIR)) \
	CGO_ENABLED=0 $(GO_TEST) -tags kubernetes -count=1 -parallel 4 -timeout 2h

test-kubernetes: need-root build harness kubernetes-programs
	$(kubernetes_test) -skip '^TestChart' $(TESTFLAGS) ./integration/kubernetes

bench-node: need-root build harness $(TOOLS)/runc-seccomp
	$(kubernetes_test) ./integration/kubernetes -run '^$$' -bench FullNode -benchtime 1x $(TESTFLAGS)

test-chart: need-root build harness kubernetes-programs chart-releases $(addprefix $(TOOLS)/,helm containerd-1.7 ctr-1.7 containerd-shim-runc-v2-1.7)
	$(kubernetes_test) ./integration/kubernetes -run '^TestChart' $(TESTFLAGS)

# The outage cases in the guest of mk/vm.mk, with cgroup v2 and the systemd driver.
test-vm-kubelet: need-root need-qemu vm-guest vm-payload kubernetes-programs
	install $(KUBERNETES_DIR)/kubelet $(VM_PAYLOAD)/bin/
	install $(TOOLS)/runc-seccomp $(VM_PAYLOAD)/bin/runc
	$(vm_disk)
	$(vm_test) -tags vm,kubernetes -timeout 1h -run Kubelet ./integration/vm

kubernetes-programs: $(KUBERNETES_DIR)/kubelet $(TOOLS)/runc-seccomp

$(KUBERNETES_PREFIX)/bin/kubelet:
	@command -v micromamba >/dev/null || { echo 'micromamba is missing: install it, or set KUBERNETES_DIR to a folder with etcd, kube-apiserver, kube-controller-manager, kube-scheduler, kubelet and kubectl.' >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(KUBERNETES_PREFIX) --override-channels --channel conda-forge \
		$(foreach part,server node client,kubernetes-$(part)=$(KUBERNETES_VERSION)) etcd

# Two releases, for an install and an upgrade with the chart.
chart-releases:
	set -e; for version in 1.0.0 1.0.1-dev.20260101000000.0.g0123456789ab; do \
		$(MAKE) dist DIST=$(TEST_BIN)/release-$$version VERSION=$$version DIST_ARCHES=$$($(GO) env GOARCH) DIST_TRIMPATH=false; \
	done

# containerd 1.7 cannot start the stock shim of 2.4.
$(TOOLS)/containerd-shim-runc-v2-1.7: tools/containerd-1.7/go.mod tools/containerd-1.7/go.sum | need-go
	$(QUICK_BUILD) build tools/containerd-1.7 github.com/containerd/containerd/cmd/containerd-shim-runc-v2 $(CURDIR)/$@ $(OLD_CONTAINERD_TAGS)

# To do without micromamba, copy a helm here.
$(TOOLS)/helm:
	micromamba create --yes --quiet --prefix $(abspath $@).env --override-channels --channel conda-forge kubernetes-helm=$(HELM_VERSION)
	cp $@.env/bin/helm $@ && rm -r $@.env
