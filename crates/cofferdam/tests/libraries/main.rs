//! The system's own libraries give the same results in a domain as when they are called natively.
#![allow(unsafe_code, reason = "the expected results come from calling C natively")]

#[macro_use]
extern crate testkit;

mod expat;
mod jpeg;
mod libxml2;
mod lua;
mod openssl;
mod pcre2;
mod png;
mod snappy;
mod sqlite;
mod zlib;
mod zstd;

use std::ffi::OsStr;
use std::fmt::Debug;

use cofferdam::ErrorKind;
use testkit::harness::main;
use testkit::library::{Library, Place, Result};

fn native(name: impl AsRef<OsStr>) -> Result<Library> {
    Library::open(name, Place::Native)
}

fn confined(name: impl AsRef<OsStr>) -> Result<Library> {
    // OpenSSL reads its settings, which many machines have edited.
    Library::open(name, Place::Domain(&testkit::policy().preset(cofferdam::Preset::Certificates)))
}

/// One library, loaded both ways.
struct Twins {
    native: Library,
    confined: Library,
}

impl Twins {
    fn open(name: impl AsRef<OsStr>) -> Result<Self> {
        Ok(Self { native: native(&name)?, confined: confined(&name)? })
    }

    /// Runs `body` on each, and returns the result that they must agree on.
    fn agree<T: PartialEq + Debug>(
        &mut self,
        case: impl Debug,
        body: impl Fn(&mut Library) -> Result<T>,
    ) -> Result<T> {
        let wanted =
            body(&mut self.native).map_err(|error| format!("{case:?}, native: {error}"))?;
        let got = body(&mut self.confined).map_err(|error| format!("{case:?}: {error:#}"))?;
        // `assert_eq!` would print megabytes.
        let start = |value: &T| format!("{value:?}").chars().take(300).collect::<String>();
        assert!(got == wanted, "{case:?}: got {}, but natively {}", start(&got), start(&wanted));
        Ok(got)
    }
}

/// The way in which a call ended the guest.
#[track_caller]
fn ending<T: Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().downcast::<cofferdam::Error>().unwrap().kind()
}
