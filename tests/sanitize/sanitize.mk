# RUSTC_BOOTSTRAP lets a stable compiler build with sanitizers, and naming the target keeps them out
# of build scripts.
SANITIZED = RUSTC_BOOTSTRAP=1 CARGO_INCREMENTAL=0 $(CARGO) test --target host-tuple \
	-p cambric-tests --test suite
AND_NODES := -p cambric --features bytes,serde,tokio --test service

SUITES += test-asan-short
.PHONY: test-sanitize test-asan test-asan-short test-tsan
test-sanitize: test-asan test-tsan ## Run the suites under AddressSanitizer and ThreadSanitizer

# Leaks are not looked for: memory sources are leaked on purpose, and count what they must get back.
test-asan test-asan-short: export ASAN_OPTIONS = detect_leaks=0

ASAN_ALL = RUSTFLAGS='-Zsanitizer=address -Copt-level=1' $(SANITIZED) $(AND_NODES) \
	-p cambric-core -p cambric-hal --lib --target-dir target/asan -- --quiet

# The soak would take the sanitizer's quarantine of freed memory for growth, so there that is small.
# A sanitizer ends a process that runs short of memory.
test-asan:
	$(ASAN_ALL) --skip soak:: --skip short_of_memory
	ASAN_OPTIONS=$$ASAN_OPTIONS:quarantine_size_mb=4 $(ASAN_ALL) soak::

# The cases in which a device may still hold a buffer that is given up. Optimising would take longer
# than running them.
ABANDONING := mid_read outlives_the_pages a_killed_peer removed_address as_soon_as runts \
	closing_at_once a_drain_ends revoke a_dead_peer a_cancelled a_deadline_ends

test-asan-short:
	RUSTFLAGS=-Zsanitizer=address $(SANITIZED) --target-dir target/asan -- --quiet $(ABANDONING)

# Of those left out, one reads atomics while bytes are copied over them, and one is slow.
THREADED := blocking:: dropping:: futures:: linux:: and_the_cpu udp::lifecycle udp::events \
	--skip a_read_that_is_dropped_stops --skip dropped_at_random --skip short_of_memory
RUST_SOURCE = $$(tests/tools/need-conda rust-src rust-src=$$(rustc -V | cut -d' ' -f2))

# It must see inside the standard library's locks, so that is built from its source, and it must see
# each mmap, so rustix goes through libc.
test-tsan:
	source=$(RUST_SOURCE) && __CARGO_TESTS_ONLY_SRC_ROOT=$$source/lib/rustlib/src/rust/library \
		RUSTFLAGS=-Zsanitizer=thread TSAN_OPTIONS=halt_on_error=1 \
		$(SANITIZED) $(AND_NODES) -Zbuild-std --features rustix/use-libc --target-dir target/tsan \
		-- --quiet $(THREADED)
