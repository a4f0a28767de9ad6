# FILTER picks tests by name.

EFA_TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
EFA_LIBFABRIC_PEER := $(EFA_TARGET)/efa/libfabric-peer
EFA_PEERS := LIBFABRIC_PEER=$(EFA_LIBFABRIC_PEER) CAMBRIC_PEER=$(EFA_TARGET)/quick/cambric-efa-peer \
	LIBFABRIC_2_DIR=$(CURDIR)/target/tools/libfabric/lib
EFA_TEST := $(CARGO) test --profile quick -p cambric-tests-efa --test suite

SUITES += test-efa
.PHONY: test-efa test-efa-provider test-efa-selftest test-efa-hardware efa-tools

# The tests mostly wait for each other's threads, so more of them run at once than there are CPUs.
test-efa: $(EFA_LIBFABRIC_PEER) ## Test EFA on a software card, and against stock libfabric
	$(EFA_PEERS) tests/soft-efa/with-soft-efa $(EFA_TEST) -- --test-threads 6 $(FILTER)
	$(if $(FILTER),,$(MAKE) --no-print-directory test-efa-provider test-efa-selftest)

test-efa-provider: provider-quick target/provider-quick/cards
	FI_PROVIDER_PATH=$(CURDIR)/target/provider-quick tests/soft-efa/with-soft-efa \
		tests/tools/isolate target/provider-quick/cards

test-efa-selftest:
	$(CARGO) build --profile quick -p cambric-cli
	tests/soft-efa/with-soft-efa tests/tools/isolate tests/efa/selftest $(EFA_TARGET)/quick/cambric

test-efa-hardware: ## Test EFA on this machine's own card
	@CARGO='$(CARGO)' tests/tools/need-card efa
	$(EFA_TEST) -- --test-threads 1 $(or $(FILTER),::conformance:: ::engine::)

efa-tools:
	@tests/tools/need-debian gcc libfabric-dev
	@tests/tools/need-conda libfabric libfabric=2.6.0 >/dev/null

# Built on Debian's 1.17, and run on that or on 2.6.
$(EFA_LIBFABRIC_PEER): tests/efa/libfabric-peer.c | efa-tools
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Wextra -Werror -o $@ $< -lfabric
