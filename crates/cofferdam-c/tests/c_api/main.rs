//! The C API, as C programs see it: through the installed header and libraries.

#[macro_use]
extern crate testkit;

mod cpp;
mod examples;
mod harness;
mod header;
mod wrappers;

use harness::run_tests;
use testkit::harness::main;

macro_rules! programs {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            run_tests(concat!(stringify!($name), ".c"), "cofferdam", &[]);
        }
    )*};
}

#[test]
fn not_pie() {
    run_tests("not_pie.c", "cofferdam", &["-no-pie"]);
}

#[test]
fn no_proc() {
    testkit::needs::mount_namespaces();
    run_tests("no_proc.c", "cofferdam", &[]);
}

programs! {
    callbacks
    calls
    checkpoints
    conventions
    handles
    hosts
    isolate
    nesting
    policies
    threads
    vaults
}
