fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    // Tables of different types often compile to the same code.
    println!("cargo::rustc-link-arg=--icf=all");
    println!("cargo::rustc-link-arg=-T{}/layout.ld", env!("CARGO_MANIFEST_DIR"));
}
