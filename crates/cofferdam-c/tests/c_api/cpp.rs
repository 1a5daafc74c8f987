//! `cofferdam.hpp`.

use std::fs;
use std::process::Command;

use testkit::{samples, succeed};

use crate::harness::{PREFIX, build, command, run_tests, source, workplace};

#[test]
fn owners() {
    run_tests("owners.cpp", "cofferdam", &["-std=c++20", "-O0", "-Wshadow"]);
}

#[test]
fn the_sample_in_the_manual_runs_without_exceptions() {
    for sample in samples("cpp.md", "cpp") {
        let file = workplace(&sample).join("sample.cpp");
        fs::write(&file, sample).unwrap();
        succeed(&mut command(build(&file, "cofferdam", &["-std=c++20", "-O0", "-fno-exceptions"])));
    }
}

#[test]
fn a_misuse_does_not_compile() {
    let log = workplace(fs::read(source("misuse.cpp")).unwrap()).join("errors");
    if !log.exists() {
        let mut compiler = Command::new("clang++");
        compiler.args(["-std=c++20", "-fsyntax-only", "-I"]).arg(PREFIX.join("include"));
        fs::write(&log, compiler.arg(source("misuse.cpp")).output().unwrap().stderr).unwrap();
    }
    let errors = fs::read_to_string(log).unwrap();
    let source = fs::read_to_string(source("misuse.cpp")).unwrap();
    let expected: Vec<_> =
        source.lines().filter_map(|line| Some(line.split_once("; // ")?.1)).collect();
    assert!(expected.iter().all(|words| errors.contains(words)), "{errors}");
    assert_eq!(errors.matches(" error: ").count(), expected.len(), "{errors}");
}
