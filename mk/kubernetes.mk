# The tests under a real kubelet. See docs/kubernetes.md.

KUBERNETES_VERSION := 1.34.3
KUBERNETES_PREFIX := .tools/kubernetes
# A folder with etcd, kube-apiserver, kube-controller-manager, kubelet and kubectl. By default they come from conda-forge.
KUBERNETES_DIR ?= $(KUBERNETES_PREFIX)/bin

LINT_TAGS += kubernetes
.PHONY: test-kubernetes test-vm-kubelet kubernetes-programs

test-kubernetes: need-root build harness kubernetes-programs
	$(COMPAT_ENV) SANDBOX_TEST_KUBERNETES_DIR=$(abspath $(KUBERNETES_DIR)) \
		CGO_ENABLED=0 $(GO) test -tags kubernetes -count=1 -parallel 4 -timeout 2h $(TESTFLAGS) ./integration/kubernetes

# The outage cases in the guest of mk/vm.mk, with cgroup v2 and the systemd driver.
test-vm-kubelet: need-root need-qemu vm-guest vm-payload kubernetes-programs
	install $(KUBERNETES_DIR)/kubelet $(VM_PAYLOAD)/bin/
	install $(TOOLS)/runc-seccomp $(VM_PAYLOAD)/bin/runc
	$(vm_disk)
	$(vm_test) -tags vm,kubernetes -timeout 1h -run Kubelet ./integration/vm

kubernetes-programs: $(KUBERNETES_DIR)/kubelet $(TOOLS)/runc-seccomp

$(KUBERNETES_PREFIX)/bin/kubelet:
	@command -v micromamba >/dev/null || { echo 'micromamba is missing: install it, or set KUBERNETES_DIR to a folder with etcd, kube-apiserver, kube-controller-manager, kubelet and kubectl.' >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(KUBERNETES_PREFIX) --override-channels --channel conda-forge \
		$(foreach part,server node client,kubernetes-$(part)=$(KUBERNETES_VERSION)) etcd
