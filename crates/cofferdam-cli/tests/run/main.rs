//! `cofferdam run`, as a user meets it.

#[path = "../../../cofferdam/tests/common/mod.rs"]
mod common;

mod compiled;
mod confinement;
mod defaults;
mod exec;
mod harness;
mod interpreters;
mod limits;
mod policies;
mod reports;
mod scripts;
mod signals;
mod statuses;
mod streams;
mod tools;
