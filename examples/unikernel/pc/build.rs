fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    println!("cargo::rustc-link-arg=-T{}/layout.ld", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rustc-link-arg=-Tdefmt.x");
    println!("cargo::rustc-link-arg=--no-pie");
}
