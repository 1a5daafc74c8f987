//! Each comment is what the compiler must say of its line.
#![allow(unused)]

use cofferdam::sandbox;

type Handle = *mut u8;
struct Opaque;

#[sandbox]
fn hidden_pointer(_: Handle) {} // this argument cannot be copied into a domain

#[sandbox]
fn file(_: &std::fs::File) {} // this argument cannot be copied into a domain

#[sandbox]
fn text(_: &mut str) {} // this argument cannot be written back from a domain

#[sandbox]
fn result() -> Result<Opaque, cofferdam::Error> { todo!() } // this result cannot be copied out

#[sandbox]
fn error() -> Result<(), std::fmt::Error> { todo!() } // this result cannot be copied out

#[sandbox(init = Vec::<u8>::new)] // an `init` function cannot return `Vec<u8>`
fn initialised() {}
