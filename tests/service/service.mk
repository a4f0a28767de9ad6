# PART is one of round-trips, paged and start. The paged write takes 2 GiB of memory.

.PHONY: bench-service

bench-service: ## Time async round trips against tokio's sockets, paged writes and start-up
	@$(CARGO) build --quiet --release -p cambric-bench-service
	@target/release/cambric-bench-service $(PART)
