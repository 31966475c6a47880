# The tests in an emulated guest, with cgroup v2, systemd and an older kernel. See docs/testing.md.

# The Debian release whose kernel the guest boots: bookworm has 6.1, and bullseye 5.10.
VM_KERNEL ?= bookworm

VM := .tools/vm
VM_IMAGE := integration/vm/image
# Becomes /usr/local in the guest.
VM_PAYLOAD := $(VM)/payload

# The flags of bench-vm. Those in BENCH come later, and win.
VM_BENCH := -figures lifecycle,kill,exec,probe,state,memory,working -samples 5 -probes 1

LINT_TAGS += vm vmbench
.PHONY: test-vm test-vm-short bench-vm vm-packages vm-guest vm-payload vm-payload-full need-qemu

vm_disk = $(VM_IMAGE)/disk.sh $(VM)/disk.img $(VM)/root $(VM)/kernel-$(VM_KERNEL) $(VM_PAYLOAD)
vm_test = SANDBOX_TEST_VM_KERNEL=$(CURDIR)/$(VM)/kernel-$(VM_KERNEL)/vmlinuz SANDBOX_TEST_VM_DISK=$(CURDIR)/$(VM)/disk.img \
	CGO_ENABLED=0 $(GO_TEST) -tags vm -count=1 -v

test-vm: need-root need-qemu vm-guest vm-payload-full
	$(vm_disk)
	$(vm_test) -timeout 6h $(TESTFLAGS) ./integration/vm

test-vm-short: need-root need-qemu vm-guest vm-payload
	$(vm_disk)
	$(vm_test) -timeout 30m -short $(TESTFLAGS) ./integration/vm

bench-vm: need-root need-qemu vm-guest vm-payload
	install -D -t $(VM_PAYLOAD)/libexec/bench $(TEST_BIN)/nodeinit $(TEST_BIN)/workload
	$(GO_BUILD) -ldflags '-s -w' -o $(VM_PAYLOAD)/libexec/bench/ ./integration/bench
	$(KEEPER_ENV) $(GO_BUILD) -ldflags '-s -w' -o $(VM_PAYLOAD)/libexec/bench/ ./integration/bench/collector
	$(vm_disk)
	SANDBOX_TEST_VM_BENCH='$(VM_BENCH) $(BENCH)' $(vm_test) -tags vm,vmbench -timeout 3h -run '^TestBench$$' ./integration/vm

vm-packages: package-lists
	$(APT_INSTALL) \
		qemu-system-x86 mmdebstrap debian-archive-keyring e2fsprogs >/dev/null

vm-guest: $(VM)/root/.built $(VM)/kernel-$(VM_KERNEL)/.built

$(VM)/root/.built: $(VM_IMAGE)/root.sh | need-root need-qemu
	$< $(@D)
	@touch $@

$(VM)/kernel-%/.built: $(VM_IMAGE)/kernel.sh | need-root need-qemu
	$< $* $(@D)
	@touch $@

vm-payload: build installer harness
	rm -rf $(VM_PAYLOAD)
	install -D -t $(VM_PAYLOAD)/bin $(addprefix bin/,$(PROGRAMS) sandbox-installer) $(CONTAINERD_TOOLS) $(TOOLS)/runc
	install -D -t $(VM_PAYLOAD)/share/rootfs $(TEST_BIN)/workload
	install -D -m 644 -t $(VM_PAYLOAD)/lib/systemd/system \
		"$$($(GO) list -C tools/containerd -m -f '{{.Dir}}' github.com/containerd/containerd/v2)/containerd.service"
	$(call install_units,$(VM_PAYLOAD))
	$(GO_BUILD) -ldflags '-s -w' -o $(VM_PAYLOAD)/bin/ ./integration/vm/internal/probe

vm-payload-full: vm-payload $(TOOLS)/nerdctl
	install -t $(VM_PAYLOAD)/bin $(TOOLS)/nerdctl \
		"$$($(GO) list -C tools/nerdctl -m -f '{{.Dir}}' github.com/containerd/nerdctl/v2)/extras/rootless/containerd-rootless.sh"
	GO='$(GO)' $(VM_IMAGE)/unflushed.sh $(VM_PAYLOAD)/libexec/unflushed
	GO='$(GO)' $(VM_IMAGE)/suite.sh $(VM_PAYLOAD)/src '$(STAMP)'

need-qemu:
	@[ "$$(uname -m)" = x86_64 ] || { echo 'The guest runs the programs that are built for this machine, which must be amd64.' >&2; exit 1; }
	@for program in qemu-system-x86_64 mmdebstrap mke2fs; do \
		command -v $$program >/dev/null || { echo "$$program is missing: on Debian or Ubuntu, run make vm-packages." >&2; exit 1; }; \
	done
