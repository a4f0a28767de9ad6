# SEED is the first seed, and RUNS how many follow from it. SEED alone replays that one.

SEEDS := $(or $(SEED),1000) $(or $(RUNS),$(if $(SEED),1,5000))

SUITES += sim
.PHONY: sim sim-coverage sim-planted

sim: ## Run the simulation campaign [SEED=N] [RUNS=N]
	$(CARGO) run --quiet --profile quick -p cambric-tests-campaign -- $(SEEDS)

sim-coverage: ## Print how many of the core's lines the campaign reaches
	tests/campaign/coverage $(SEEDS)

sim-planted: ## Plant bugs in a copy of the core, and see the campaign catch each
	tests/campaign/plant
