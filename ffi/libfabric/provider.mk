PROVIDER_TARGET := $(or $(CARGO_TARGET_DIR),target)

SUITES += test-provider
.PHONY: provider install-provider provider-quick provider-tools test-provider

# libfabric loads only names that end in fi.so. `install` replaces the file instead of overwriting
# it, which would crash a program that has it loaded.
provider: ## Build the libfabric provider, as target/provider/libcambric-fi.so
	$(CARGO) build --release -p cambric-libfabric
	install -D $(PROVIDER_TARGET)/release/libcambric_fi.so target/provider/libcambric-fi.so

install-provider: provider ## Install the provider where libfabric looks, or under PREFIX if that is given
	DESTDIR='$(DESTDIR)' ffi/libfabric/install target/provider/libcambric-fi.so \
		'$(if $(filter file,$(origin PREFIX)),,$(PREFIX))'

# With assertions, for the suites.
provider-quick:
	$(CARGO) build --profile quick -p cambric-libfabric
	install -D $(PROVIDER_TARGET)/quick/libcambric_fi.so target/provider-quick/libcambric-fi.so

test-provider: provider-quick target/provider-quick/calls ## Test the provider under libfabric 1.17 and 2.6
	$(CARGO) test --quiet --profile quick -p cambric-libfabric --test layout >target/provider-quick/layout.cpp
	$(CXX) -std=c++17 -fsyntax-only target/provider-quick/layout.cpp
	$(CARGO) build --profile quick -p cambric-soft-efa
	tests/tools/isolate ffi/libfabric/tests/run

provider-tools:
	@tests/tools/need-debian g++ gcc iproute2 libfabric-bin libfabric-dev
	@tests/tools/need-conda libfabric libfabric=2.6.0 >/dev/null

# Built on Debian's 1.17, and run on that or on 2.6.
target/provider-quick/calls: $(wildcard ffi/libfabric/tests/calls/*) | provider-tools
	@mkdir -p $(@D)
	$(CC) -O1 -g -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -o $@ $(filter %.c,$^) -lfabric
