# ROWS picks rows by the start of their names (ROWS=shm-latency,udp), and gives them more rounds.
# QUICK=1 runs fewer, shorter ones. `race-run` builds nothing, for when the machine must stay quiet.

RACE_DIR := target/race
RACE_PEERS := $(CURDIR)/target/tools/peers
RACE_HARNESS := bench/race/harness
RACE_CFLAGS := -O2 -flto -g -Wall -Wextra -Werror
RACE_FLAGS_ucx := -isystem $(RACE_PEERS)/include -L$(RACE_PEERS)/lib -lucp -lucs
# Debian's headers, and conda-forge's newer library at run time.
RACE_FLAGS_libfabric := -lfabric
RACE_FLAGS_efa := -lfabric
RACE_FLAGS_cambric := -Iffi/c/include -L$(RACE_DIR) -lcambric_c -Wl,-rpath,$(CURDIR)/$(RACE_DIR)
RACE_ENGINES := target/tools/transfer-engines
RACE_DRIVER := target/quick/cambric-race

SUITES += test-instructions
LINTS += lint-race

.PHONY: race race-build race-run race-c-library race-tools efa-overhead test-instructions lint-race

lint-race:
	tools=$$(tests/tools/need-conda python-lint ruff mypy numpy)/bin && cd $(RACE_HARNESS) && \
		$$tools/ruff check --no-cache && $$tools/ruff format --no-cache --line-length 100 --check && \
		$$tools/mypy --strict --ignore-missing-imports --cache-dir /dev/null pages.py

test-instructions: build efa-overhead ## Fail if a message takes 5% more instructions than was recorded
	tests/tools/need-debian valgrind
	bench/race/check-instructions

race: race-build $(if $(ROWS),,race-mpi-build) ## Race UCX, libfabric, NIXL and Mooncake, and print a table (ROWS=shm-latency QUICK=1)
	@$(MAKE) --no-print-directory race-run $(if $(ROWS),,race-mpi-run DURATION=$(or $(DURATION),90))

race-run:
	@tests/tools/isolate $(RACE_DRIVER) $(if $(QUICK),--quick) $(ROWS)

race-build: build provider efa-overhead $(addprefix $(RACE_DIR)/,cambric ucx libfabric ring udp efa) $(RACE_ENGINES)/.installed
	$(CARGO) build --release -p cambric-bench-service --bin cambric-bench-service
	$(CARGO) build --profile quick -p cambric-race -p cambric-soft-efa
	cp target/release/cambric-efa-overhead $(RACE_DIR)

efa-overhead:
	$(CARGO) build --release -p cambric-efa-overhead

$(RACE_DIR)/cambric: | race-c-library

race-c-library:
	$(CARGO) rustc -p cambric-c --release --crate-type cdylib
	install -D target/release/libcambric_c.so $(RACE_DIR)/libcambric_c.so

# On host memory, neither needs the GPU libraries that it depends on.
$(RACE_ENGINES)/.installed:
	@python3 -c 'import ensurepip' 2>/dev/null || tests/tools/need-debian python3-venv
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet 'numpy==2.*'
	$(@D)/bin/pip install --quiet --no-deps 'nixl-cu12==1.5.*' 'mooncake-transfer-engine-non-cuda==0.3.*'
	touch $@

race-tools:
	@tests/tools/need-debian gcc iproute2 libfabric-dev valgrind
	@tests/tools/need-conda peers libfabric=2.6 ucx=1.22 >/dev/null

$(RACE_DIR)/%: $(RACE_HARNESS)/%.c $(wildcard $(RACE_HARNESS)/m*.c $(RACE_HARNESS)/*.h) | race-tools
	@mkdir -p $(@D)
	$(CC) $(RACE_CFLAGS) -o $@ $(filter %.c,$^) $(RACE_FLAGS_$*) -Wl,-rpath,$(RACE_PEERS)/lib
