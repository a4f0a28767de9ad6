//! The bindings agree with the installed C headers, in the judgement of the C compiler.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use rdma_core_sys::{EFADV_CONSTANTS, EFADV_LAYOUTS, Layout, VERBS_CONSTANTS, VERBS_LAYOUTS};

/// Structs that later releases extend. The library is told their size, or owns them.
const GROWING: [&str; 3] = ["ibv_port_attr", "ibv_qp_ex", "verbs_context"];

fn compile(source: &str) -> Result<String, String> {
    let mut compiler = Command::new("cc")
        .args(["-xc", "-", "-include", "infiniband/efadv.h", "-include", "stddef.h"])
        .arg(if source.is_empty() { "-E" } else { "-fsyntax-only" })
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("a C compiler is installed");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// C assertions about the fields for which `known` holds.
fn claims(layout: &Layout, known: impl Fn(&str) -> bool) -> Vec<String> {
    let name = layout.name;
    let offset = |field| format!("offsetof(struct {name}, {field})");
    let mut claims = Vec::new();
    for field in layout.fields.iter().filter(|field| !field.name.starts_with('_')) {
        if !known(field.name) {
            continue;
        }
        claims.push(format!("sizeof(((struct {name} *)0)->{}) == {}", field.name, field.size));
        claims.push(if name == "verbs_context" {
            let back = layout.fields.last().unwrap().offset - field.offset;
            format!("{} - {} == {back}", offset("context"), offset(field.name))
        } else {
            format!("{} == {}", offset(field.name), field.offset)
        });
    }
    claims
}

fn check(claims: &[String]) -> Result<String, String> {
    compile(&claims.iter().fold(String::new(), |mut source, claim| {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
        source
    }))
}

#[test]
fn verbs_structs_and_constants_match() {
    let mut all: Vec<_> =
        VERBS_CONSTANTS.iter().map(|(n, value)| format!("{n} == {value}")).collect();
    for layout in VERBS_LAYOUTS {
        let relation = if GROWING.contains(&layout.name) { ">=" } else { "==" };
        all.push(format!("sizeof(struct {}) {relation} {}", layout.name, layout.size));
        all.extend(claims(layout, |_| true));
    }
    check(&all).unwrap_or_else(|errors| panic!("{errors}"));
}

/// `efadv.h` gains members in most releases, so this checks those that the installed one has.
#[test]
fn efadv_structs_and_constants_match() {
    let header = compile("").unwrap_or_else(|errors| panic!("{errors}"));
    let has = |text: &str, word: &str| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|found| found == word)
    };
    let constants = EFADV_CONSTANTS.iter().filter(|(name, _)| has(&header, name));
    let mut all: Vec<_> = constants.map(|(name, value)| format!("{name} == {value}")).collect();
    for layout in EFADV_LAYOUTS {
        if let Some((_, rest)) = header.split_once(&format!("struct {} {{", layout.name)) {
            let body = rest.split("\n};").next().unwrap();
            all.extend(claims(layout, |field| has(body, field)));
        }
    }
    assert!(all.len() >= 30, "efadv.h is too old to check: {} claims", all.len());
    check(&all).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn a_wrong_claim_is_caught() {
    let errors = check(&["sizeof(struct ibv_sge) == 15".to_owned()]).unwrap_err();
    assert!(errors.contains("ibv_sge"), "{errors}");
}
