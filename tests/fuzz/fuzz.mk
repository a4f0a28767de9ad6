# FUZZ names the targets, and FUZZ_SECONDS is the time that each gets.

FUZZ ?= $(basename $(notdir $(wildcard tests/fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 600
FUZZ_TOOL := target/tools/cargo-fuzz
FUZZ_CRATE := --manifest-path tests/fuzz/Cargo.toml

LINTS += lint-fuzz
.PHONY: fuzz lint-fuzz

# RUSTC_BOOTSTRAP lets a stable compiler build with AddressSanitizer.
fuzz: $(FUZZ_TOOL)/bin/cargo-fuzz ## Fuzz each parser for ten minutes
	@tests/tools/need-debian g++
	for target in $(FUZZ); do \
		RUSTC_BOOTSTRAP=1 $< run --fuzz-dir tests/fuzz --codegen-units 16 $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=60 -max_len=1024 -len_control=0 \
			-print_final_stats=1 || exit; \
	done

$(FUZZ_TOOL)/bin/cargo-fuzz:
	$(CARGO) install cargo-fuzz --version '^0.13' --locked --debug --root $(FUZZ_TOOL)

lint-fuzz:
	$(CARGO) fmt $(FUZZ_CRATE) --check
	$(CARGO) clippy $(FUZZ_CRATE) --target-dir target --no-default-features -- -D warnings
