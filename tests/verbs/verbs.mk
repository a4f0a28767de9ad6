# FILTER picks tests by name.

VERBS_TEST := $(CARGO) test --profile quick -p cambric-tests-verbs
VERBS_IN_GUEST := --config 'target."cfg(unix)".runner = "$(CURDIR)/tests/verbs/guest/run"'

SUITES += test-verbs
.PHONY: test-verbs test-verbs-hardware

test-verbs: ## Test InfiniBand and RoCE on Soft-RoCE, in QEMU
	@tests/tools/need-debian gcc libibverbs-dev
	$(VERBS_TEST) --test layout -- $(FILTER)
	$(VERBS_TEST) $(VERBS_IN_GUEST) --test device -- --test-threads 1 $(FILTER)

test-verbs-hardware: ## Test InfiniBand or RoCE on this machine's own port
	$(VERBS_TEST) --test device -- --test-threads 1 --skip guest:: $(FILTER)
