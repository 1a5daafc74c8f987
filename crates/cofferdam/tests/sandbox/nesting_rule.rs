//! A sandboxed function gains nothing by calling one that it does not list.

use cofferdam::ErrorKind::InvalidInput;
use cofferdam::sandbox::configure;
use cofferdam::{Engine, Policy, Result, sandbox};
use testkit::fails;

use crate::start;

#[sandbox]
fn callee() -> Result<()> {
    Ok(())
}

#[sandbox]
fn caller() -> Result<()> {
    callee()
}

fn other_engine() -> Engine {
    if testkit::engine() == Engine::Keys { Engine::Process } else { Engine::Keys }
}

#[test]
fn every_option_that_gives_more_needs_listing() {
    type Options = fn(Policy) -> Policy;
    let call = |outer: Options, inner: Options| {
        configure("nesting_rule::caller", outer).unwrap();
        configure("nesting_rule::callee", inner).unwrap();
        caller()
    };
    let cases: [(Options, Options, &str); 7] = [
        (|it| it, Policy::scratch_directory, "no scratch directory"),
        (|it| it, |it| it.engine(other_engine()), "another engine"),
        (|it| it.private().engine(Engine::Process), |it| it.engine(Engine::Auto), "no output"),
        (|it| it.max_threads(2), |it| it, "fewer threads"),
        (|it| it.read(".").hide("src"), |it| it.read("."), "hidden from it"),
        (|it| it.read(".").hide("src"), |it| it.read("src/lib.rs").hide("src"), "may not read"),
        (|it| it.read("src"), |it| it.write("src"), "may not write"),
    ];
    start();
    for (outer, inner, words) in cases {
        fails(call(outer, inner), InvalidInput, words);
    }
    let more: Options = |it| it.scratch_directory().read(".").hide("src");
    call(more, |it| it.scratch_directory().discard_output().read("tests")).unwrap();
}
