BARE_TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
BARE_TRIPLES := x86_64-unknown-none thumbv7em-none-eabihf riscv32imac-unknown-none-elf
CROSS_CARGO := tests/bare/cross $(CARGO)
BARE_CHECK := $(CROSS_CARGO) check -p cambric-hal -p cambric-core $(BARE_TRIPLES:%=--target %)

SUITES += test-targets test-frames
.PHONY: test-targets test-frames frame-costs echo-client

test-targets: board ## Check the core for three bare targets and without its features, link it for Arm, and check Linux on arm64
	$(BARE_CHECK)
	$(BARE_CHECK) --features defmt
	tests/tools/cargo-arm64 check -p cambric -p cambric-hal-verbs
	$(CARGO) test -p cambric-core --no-default-features --test lean
	$(CARGO) test -p cambric-core --no-default-features --features accesses --test lean
	size -A $(BOARD) | grep -E '^\.(text|rodata|bss) '

test-frames: frame-costs ## Count the instructions of messages in Ethernet frames
	@tests/tools/need-debian valgrind
	tests/bare/count-frames

frame-costs:
	$(CARGO) build --release -p cambric-core --example frame_costs
	$(CARGO) rustc -p cambric-c --profile freestanding --crate-type staticlib --no-default-features
	$(C_COMPILE) ffi/c/tests/frame-costs.c -Iffi/c/include $(BARE_TARGET)/freestanding/libcambric_c.a \
		-o $(BARE_TARGET)/frame-costs-in-c

echo-client:
	@tests/tools/need-debian iproute2 nftables ethtool
	$(CARGO) build --profile quick -p cambric-echo
