//! The version of the ABI. `tests/abi-1.c` holds it to what it was.

/// The ABI's major version times 1,000, plus its minor version. A minor version only adds. The
/// major version is also the number in `libcambric.so.1`.
pub const CAMBRIC_ABI_VERSION: u32 = 1001;

/// The `CAMBRIC_ABI_VERSION` of the library itself, which may be later than a program's header.
#[unsafe(no_mangle)]
pub extern "C" fn cambric_abi_version() -> u32 {
    CAMBRIC_ABI_VERSION
}
