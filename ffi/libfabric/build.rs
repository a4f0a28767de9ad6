//! Keeps the library loaded: libfabric unloads its providers at exit, while the devices' threads
//! may still be running.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
