//! The header agrees with the libraries.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use cofferdam_options::{Interface, TABLE};
use testkit::succeed;

use crate::harness::{PREFIX, STRICT, build, command, workplace};

fn header() -> String {
    fs::read_to_string(PREFIX.join("include/cofferdam.h")).unwrap()
}

fn exports(library: &str, table: &str) -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    let listing = succeed(nm.args([table, "--defined-only"]).arg(PREFIX.join("lib").join(library)));
    listing.lines().filter_map(|line| Some(line.split(' ').nth(2)?.into())).collect()
}

/// The functions that the header declares and does not define, as the compiler sees them.
fn declared(test: &str) -> BTreeSet<String> {
    let listing = workplace(test).join("declarations");
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-aux-info"]).arg(&listing);
    succeed(compiler.arg(PREFIX.join("include/cofferdam.h")));
    let listing = fs::read_to_string(listing).unwrap();
    let lines =
        listing.lines().filter(|line| line.contains("cofferdam.h") && line.contains(" extern "));
    lines
        .map(|line| line.split(" (").next().unwrap().rsplit([' ', '*']).next().unwrap().into())
        .collect()
}

#[test]
fn the_libraries_export_just_what_it_declares() {
    let declared = declared("exports");
    assert!(declared.contains("cofferdam_isolate"));
    assert!(declared.iter().all(|name| name.starts_with("cofferdam_")), "{declared:?}");
    for exported in
        [exports("libcofferdam.so", "--dynamic"), exports("libcofferdam.a", "--extern-only")]
    {
        assert_eq!(exported.symmetric_difference(&declared).collect::<Vec<_>>(), [""; 0]);
    }
}

#[test]
fn it_has_a_setter_for_each_option_in_the_table() {
    let options = TABLE.iter().filter(|spec| spec.in_c).map(|spec| Interface::C.option(spec.name));
    let others = ["new", "free", "load", "parse"].map(|name| format!("cofferdam_policy_{name}"));
    let mut declared = declared("setters");
    declared.retain(|name| name.starts_with("cofferdam_policy_"));
    assert_eq!(declared, options.chain(others).collect());
}

#[test]
fn it_stands_alone_in_c_and_in_cpp() {
    let picky =
        ["-fsyntax-only", "-pedantic", "-Wconversion", "-Wshadow", "-Wundef", "-Wcast-qual"];
    for language in
        [["c", "-std=c99"], ["c", "-std=c11"], ["c++", "-std=c++11"], ["c++", "-std=c++20"]]
    {
        let mut compiler = Command::new("cc");
        compiler.args(STRICT).args(picky).arg("-x").args(language);
        succeed(compiler.arg(PREFIX.join("include/cofferdam.h")));
    }
}

#[test]
fn the_library_numbers_statuses_as_it_does() {
    let header = header();
    let (_, statuses) = header.split_once("enum cofferdam_status {").unwrap();
    let lines = statuses.split('}').next().unwrap().lines();
    let names: Vec<_> = lines.filter_map(|line| Some(line.trim().split_once(" = ")?.0)).collect();
    let prints: String =
        names.iter().map(|name| format!("puts(cofferdam_status_name({name}));")).collect();
    let file = workplace("statuses").join("statuses.c");
    let program =
        format!("#include <cofferdam.h>\n#include <stdio.h>\nint main(void) {{ {prints} }}\n");
    fs::write(&file, program).unwrap();
    let printed = succeed(&mut command(build(&file, "cofferdam-static", &[])));
    assert_eq!(printed.lines().collect::<Vec<_>>(), names);
    assert!(names.len() > 30);
}
