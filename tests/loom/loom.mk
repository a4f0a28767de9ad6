SUITES += test-loom

.PHONY: test-loom
test-loom: ## Check the lock-free rings and the sleep-and-wake handshake with loom
	RUSTFLAGS='--cfg loom' $(CARGO) test -p cambric-core --test loom --target-dir target/loom
