PREFIX ?= /usr/local
C_PROFILE ?= release
C_BUILT := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
C_SONAME := libcambric.so.1
# Where the tests install the libraries, and how they compile against them.
C_STAGE := $(C_BUILT)/c
C_PKG_CONFIG := PKG_CONFIG_PATH=$(C_STAGE)/lib/pkgconfig pkg-config --cflags --libs
C_COMPILE := $(CC) -O2 -Wall -Wextra -Werror
C_HOSTED := $$($(C_PKG_CONFIG) cambric) -Wl,-rpath,$(C_STAGE)/lib
C_FREESTANDING := $$($(C_PKG_CONFIG) cambric-freestanding)
C_SUITE := $(addprefix ffi/c/tests/,rig.c basics.c serving.c regions.c kinds.c)
C_NO_LIBC := $(C_COMPILE) -nostdlib -static -ffreestanding -fno-stack-protector \
	ffi/c/tests/freestanding.c ffi/c/tests/runtime.c $(C_SUITE)
C_NO_LTO := $(C_STAGE)/no-lto
CBINDGEN := target/tools/cbindgen/bin/cbindgen

SUITES += test-c
LINTS += lint-c
.PHONY: install-c c-header test-c lint-c c-staged

install-c: ## Install the C libraries, their header and pkg-config files under PREFIX
	$(CARGO) rustc -p cambric-c --profile $(C_PROFILE) --crate-type cdylib -- -Clink-arg=-Wl,-soname,$(C_SONAME)
	$(CARGO) rustc -p cambric-c --profile freestanding --crate-type staticlib --no-default-features
	PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' ffi/c/install \
		$(C_BUILT)/$(C_PROFILE)/libcambric_c.so $(C_BUILT)/freestanding/libcambric_c.a

c-header: $(CBINDGEN) ## Generate ffi/c/include/cambric.h
	$(CBINDGEN) --quiet --config ffi/c/cbindgen.toml --output ffi/c/include/cambric.h ffi/c/src/lib.rs

test-c: c-staged ## Test both C libraries as installed, one of them with no libc, and their ABI
	$(C_COMPILE) -std=c11 -pedantic ffi/c/tests/abi-1.c -I$(C_STAGE)/include -fsyntax-only
	ffi/c/tests/exports $(C_STAGE)/lib
	$(CXX) -Wall -Wextra -Werror -x c++ $(C_STAGE)/include/cambric.h -fsyntax-only
	$(C_COMPILE) ffi/c/examples/hello.c $(C_HOSTED) -o $(C_STAGE)/hello
	$(C_STAGE)/hello | grep -x 'hello, world'
	sed -n '/^```c$$/,/^```$$/ { /^```/!p }' examples/programs/tests/first-release.md | \
		$(C_COMPILE) -x c - $(C_HOSTED) -o $(C_STAGE)/first-release
	$(C_STAGE)/first-release | grep -x 'hello, world'
	$(C_COMPILE) ffi/c/tests/hosted.c $(C_SUITE) $(C_HOSTED) -o $(C_STAGE)/hosted
	$(C_STAGE)/hosted
	$(C_COMPILE) ffi/c/tests/dmabuf.c $(C_SUITE) $(C_HOSTED) -o $(C_STAGE)/dmabuf
	tests/soft-efa/with-soft-efa $(C_STAGE)/dmabuf
	$(C_NO_LIBC) $(C_FREESTANDING) -o $(C_STAGE)/freestanding
	$(C_STAGE)/freestanding
	$(CARGO) rustc -p cambric-c --config 'profile.dev.panic="abort"' --crate-type staticlib --no-default-features
	PREFIX=$(C_NO_LTO) DESTDIR= ffi/c/install $(C_STAGE)/lib/$(C_SONAME) $(C_BUILT)/debug/libcambric_c.a
	$(C_NO_LIBC) -I$(C_NO_LTO)/include $(C_NO_LTO)/lib/libcambric-freestanding.a -o $(C_NO_LTO)/freestanding
	$(C_NO_LTO)/freestanding

lint-c: $(CBINDGEN)
	$(CBINDGEN) --quiet --config ffi/c/cbindgen.toml ffi/c/src/lib.rs | diff -u ffi/c/include/cambric.h -
	$(CROSS_CARGO) clippy -p cambric-c --no-default-features --target thumbv7em-none-eabihf -- -D warnings

c-staged:
	@tests/tools/need-debian pkgconf g++
	$(MAKE) install-c PREFIX=$(C_STAGE) DESTDIR= C_PROFILE=quick

$(CBINDGEN):
	$(CARGO) install --quiet --locked --debug --root target/tools/cbindgen cbindgen@0.29.2
