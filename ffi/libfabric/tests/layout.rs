//! Prints C assertions that hold if the declarations agree with libfabric's headers.

#[path = "../src/abi/mod.rs"]
mod abi;

use abi::{CONSTANTS, Field, Layout, STRUCTS, TABLES};

fn main() {
    for header in ["fi_atomic", "fi_collective", "fi_trigger", "providers/fi_log"] {
        println!("#include <rdma/{header}.h>");
    }
    let claim = |claim: String| println!("_Static_assert({claim}, \"{claim}\");");
    CONSTANTS.iter().for_each(|(name, value)| claim(format!("{name} == {value}ull")));
    for Layout { name, size, fields } in STRUCTS.iter().chain(TABLES) {
        claim(format!("sizeof(struct {name}) == {size}"));
        for Field { name: field, offset, size } in *fields {
            claim(format!("offsetof(struct {name}, {field}) == {offset}"));
            claim(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
}
