PROVIDER_TARGET := $(or $(CARGO_TARGET_DIR),target)

.PHONY: provider provider-quick

# libfabric loads only names that end in fi.so. `install` replaces the file instead of overwriting
# it, which would crash a program that has it loaded.
provider: ## Build the libfabric provider, as target/provider/libcambric-fi.so
	$(CARGO) build --release -p cambric-libfabric
	install -D $(PROVIDER_TARGET)/release/libcambric_fi.so target/provider/libcambric-fi.so

# With assertions, for the suites.
provider-quick:
	$(CARGO) build --profile quick -p cambric-libfabric
	install -D $(PROVIDER_TARGET)/quick/libcambric_fi.so target/provider-quick/libcambric-fi.so
