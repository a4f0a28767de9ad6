# FILTER picks tests by name.

VERBS_TEST := $(CARGO) test --profile quick -p cambric-tests-verbs
verbs_runner = --config 'target."cfg(unix)".runner = "$(CURDIR)/tests/verbs/guest/$(1)"'

SUITES += test-verbs
.PHONY: test-verbs test-verbs-provider test-verbs-hardware

test-verbs: ## Test InfiniBand and RoCE on Soft-RoCE, in QEMU
	@tests/tools/need-debian gcc libibverbs-dev
	$(VERBS_TEST) --test layout -- $(FILTER)
	$(VERBS_TEST) $(call verbs_runner,run) --test suite -- --test-threads 3 --skip wire:: $(FILTER)
	$(if $(FILTER),,$(VERBS_TEST) $(call verbs_runner,run-two) --test suite -- wire::)
	$(if $(FILTER),,$(MAKE) --no-print-directory test-verbs-provider)

test-verbs-provider: provider-quick target/provider-quick/cards target/mpi/exercise-openmpi5 target/mpi/exercise-mpich
	$(CARGO) build --profile quick -p cambric-cli
	GUEST_TIMEOUT=900 tests/verbs/guest/run tests/verbs/provider/run "$(or $(CARGO_TARGET_DIR),$(CURDIR)/target)/quick/cambric"

target/provider-quick/cards: $(wildcard tests/verbs/provider/*.c) $(wildcard ffi/libfabric/tests/calls/rig.*) | provider-tools
	@mkdir -p $(@D)
	$(CC) -O1 -g -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -Iffi/libfabric/tests/calls -o $@ $(filter %.c,$^) -lfabric \
		-Wl,--export-dynamic-symbol=ibv_reg_mr_iova2

test-verbs-hardware: ## Test InfiniBand or RoCE on this machine's own port
	@CARGO='$(CARGO)' tests/tools/need-card verbs
	$(VERBS_TEST) --test suite -- --test-threads 1 --skip guest:: --skip wire:: $(FILTER)
