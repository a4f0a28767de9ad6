//! Prints C++ assertions that hold if the declarations agree with libfabric's headers.

#[path = "../src/abi/mod.rs"]
mod abi;

use abi::{CONSTANTS, FACES, Field, Layout, SLOTS, STRUCTS, Slot, TABLES};

fn main() {
    print!("{}", include_str!("layout.hpp"));
    let claim = |claim: String| println!("static_assert({claim}, \"{claim}\");");
    CONSTANTS.iter().for_each(|(name, value)| claim(format!("{name} == {value}ull")));
    for Layout { name, size, fields } in STRUCTS.iter().chain(FACES) {
        claim(format!("sizeof(struct {name}) == {size}"));
        for Field { name: field, offset, size } in *fields {
            claim(format!("offsetof(struct {name}, {field}) == {offset}"));
            claim(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    TABLES.iter().for_each(|(name, size)| claim(format!("sizeof({name}) == {size}")));
    for Slot { table, name, offset, arguments, result } in SLOTS {
        let arguments = arguments.replace('\n', " ");
        claim(format!("offsetof({table}, {name}) == {offset}"));
        claim(format!("matches<decltype({table}::{name}), {result}({arguments})>"));
    }
}
