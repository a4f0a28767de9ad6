# `make test` runs a short slice of every scenario, and builds the same program.

STRESS = $(CARGO) test --workspace --profile quick --test stress --

SUITES += test-crowds test-growth
.PHONY: stress test-crowds test-growth

stress: ## Run real processes through kills, floods and exhaustion (ONLY=word picks scenarios)
	$(STRESS) --full $(ONLY)

test-crowds: ## Exchange messages all-to-all among 64 processes, and among 192 on shared memory
	$(STRESS) --wide all_exchange a_large_job

test-growth: ## Check that ten times a load takes at most 13 times the instructions (ONLY=word)
	tests/tools/need-debian valgrind
	$(STRESS) --growth $(ONLY)
