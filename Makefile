# `make help` lists the targets. A suite that needs system tools keeps its target beside it, in a
# .mk file, and adds it to SUITES so that CI runs it.

.DEFAULT_GOAL := help
CARGO ?= cargo
SUITES :=
LINTS :=

include $(wildcard tests/*/*.mk bench/*/*.mk examples/*/*.mk ffi/*/*.mk)

.PHONY: help build install run test lint check suites clean

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed 's/:.*## /\t/' | expand -t 21

build: ## Build the library and the cambric command
	$(CARGO) build --release -p cambric-cli

install: install-c install-provider ## Install the C libraries and the libfabric provider

run: build ## Exchange verified messages between two processes, and print their speed
	@for test in latency rate bandwidth; do \
		$(CARGO) run --quiet --release -p cambric-cli -- bench $$test --transport shm || exit; \
	done

test: ## Run every test that needs only Rust
	$(CARGO) test --workspace --profile quick

lint: $(LINTS) ## Check formatting, clippy, rustdoc and the scripts
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	$(CARGO) clippy -p cambric-core --no-default-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --workspace --no-deps --quiet
	tests/tools/need-debian shellcheck
	git grep -lE '^#!.*(ba)?sh$$' -- ':!*.md' | xargs shellcheck

check: lint test ## Run lint, the tests and a short campaign: a few minutes, once built
	$(MAKE) sim RUNS=500

suites: $(SUITES) ## Run the suites that install system tools

clean: ## Remove everything built or installed under target/
	$(CARGO) clean
