# `make test` runs a short slice of this, so it is not among the suites.

.PHONY: stress
stress: ## Run real processes through kills, floods and exhaustion (ONLY=word picks scenarios)
	$(CARGO) test -p cambric-tests --profile quick --test stress -- --full $(ONLY)
