UNIKERNEL_BUILT := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)/bare
UNIKERNEL_MANIFEST := --manifest-path examples/unikernel/Cargo.toml
UNIKERNEL_FLAGS := $(UNIKERNEL_MANIFEST) --target-dir $(UNIKERNEL_BUILT)
UNIKERNEL_PC := $(UNIKERNEL_FLAGS) --profile small -p unikernel --target x86_64-unknown-none
UNIKERNEL_BOARD := $(UNIKERNEL_FLAGS) --profile small -p board --target thumbv7em-none-eabihf
# defmt leaves out, as each crate is compiled, whatever is below this level.
DEFMT_LOG ?= info
BOARD := $(UNIKERNEL_BUILT)/thumbv7em-none-eabihf/small/board

SUITES += test-unikernel
LINTS += lint-unikernel
.PHONY: run-unikernel test-unikernel lint-unikernel unikernel board

# The guests have no job key.
run-unikernel test-unikernel: CAMBRIC_KEY :=

run-unikernel: unikernel echo-client ## Boot the unikernel in QEMU, and run a Linux client against it
	@tests/bare/versus-linux --expect 'a client left' tap 7000 examples/unikernel/boot pc

test-unikernel: unikernel board echo-client ## Test the unikernel and the Arm board, with loss and a restart
	bash -o pipefail -c "tests/bare/versus-linux --faults --expect 'halted [1-9]' tap 7000 examples/unikernel/boot pc | \
		awk '{ print } /connection [0-9]+ is given up/ { has_core_log = 1 } END { exit !has_core_log }'"
	tests/bare/versus-linux --faults --expect 'stack used' tap 7000 examples/unikernel/boot board

lint-unikernel:
	$(CARGO) fmt $(UNIKERNEL_MANIFEST) -p board -p unikernel -p show-log --check
	DEFMT_LOG=$(DEFMT_LOG) $(CROSS_CARGO) clippy $(UNIKERNEL_PC) -- -D warnings
	$(CROSS_CARGO) clippy $(UNIKERNEL_BOARD) -- -D warnings

unikernel:
	@tests/tools/need-qemu >/dev/null
	DEFMT_LOG=$(DEFMT_LOG) $(CROSS_CARGO) build $(UNIKERNEL_PC)
	$(CARGO) build $(UNIKERNEL_FLAGS) -p show-log

board:
	$(CROSS_CARGO) build $(UNIKERNEL_BOARD)
