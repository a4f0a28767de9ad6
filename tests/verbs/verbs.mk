# FILTER picks tests by name.

VERBS_TEST := $(CARGO) test --profile quick -p cambric-tests-verbs
verbs_runner = --config 'target."cfg(unix)".runner = "$(CURDIR)/tests/verbs/guest/$(1)"'

SUITES += test-verbs
.PHONY: test-verbs test-verbs-hardware

test-verbs: ## Test InfiniBand and RoCE on Soft-RoCE, in QEMU
	@tests/tools/need-debian gcc libibverbs-dev
	$(VERBS_TEST) --test layout -- $(FILTER)
	$(VERBS_TEST) $(call verbs_runner,run) --test suite -- --test-threads 3 --skip wire:: $(FILTER)
	$(if $(FILTER),,$(VERBS_TEST) $(call verbs_runner,run-two) --test suite -- wire::)

test-verbs-hardware: ## Test InfiniBand or RoCE on this machine's own port
	$(VERBS_TEST) --test suite -- --test-threads 1 --skip guest:: --skip wire:: $(FILTER)
