# `make test` runs a short slice of every scenario, and builds the same program.

STRESS = $(CARGO) test --workspace --profile quick --test stress --

SUITES += test-crowds
.PHONY: stress test-crowds

stress: ## Run real processes through kills, floods and exhaustion (ONLY=word picks scenarios)
	$(STRESS) --full $(ONLY)

test-crowds: ## Exchange messages all-to-all among 64 processes, and among 192 on shared memory
	$(STRESS) --wide all_exchange a_large_job
