//! The `cofferdam` command, as a user meets it.

#[macro_use]
extern crate testkit;

mod cache;
mod commands;
mod compiled;
mod confinement;
mod defaults;
mod exec;
mod harness;
mod interpreters;
mod limits;
mod policies;
mod processes;
mod reports;
mod scripts;
mod signals;
mod statuses;
mod streams;
mod tools;

use testkit::harness::main;
