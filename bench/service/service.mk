# PART is one of round-trips, paged and start. The paged transfers take 512 MiB of memory.

SUITES += count-service
.PHONY: bench-service count-service soak-service

bench-service: ## Time async round trips against tokio's sockets, paged transfers and start-up
	@$(CARGO) build --quiet --release -p cambric-bench-service
	@target/release/cambric-bench-service $(PART)

count-service: ## Count the instructions of a message through blocking calls and futures
	tests/tools/need-debian valgrind
	$(CARGO) build --quiet --release -p cambric-bench-service --bin cambric-bench-service
	bench/service/count-instructions

SOAK_ROUNDS ?= 1000
soak-service: ## Kill, stop and restart a server and its clients, SOAK_ROUNDS times on each transport
	SOAK_ROUNDS=$(SOAK_ROUNDS) $(CARGO) test --profile quick -p cambric --all-features --test service \
		soak:: -- --nocapture
