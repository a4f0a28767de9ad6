# Linux 5.10 cannot count changes that are under way. On arm64, 6.1 cannot protect pages and 6.12 can.

WATCHER_TESTS := -p cambric --lib memory::watch
kernel_runner = --config 'target."cfg(unix)".runner = "$(CURDIR)/tests/kernels/run $(1)"'

.PHONY: test-kernels

test-kernels: ## Test the memory watcher on an old kernel and on arm64, in QEMU
	@tests/tools/need-debian gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	$(CARGO) test $(WATCHER_TESTS) $(call kernel_runner,bullseye amd64 linux-image-cloud-amd64)
	tests/tools/cargo-arm64 test $(WATCHER_TESTS) $(call kernel_runner,bookworm arm64 linux-image-cloud-arm64)
	tests/tools/cargo-arm64 test $(WATCHER_TESTS) $(call kernel_runner,bookworm-security arm64 linux-image-6.12-cloud-arm64)
