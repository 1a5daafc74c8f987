//! Real libraries in a domain, against the same file called directly.
//!
//! Each workload is written once and runs in both places. Its input is in place before timing.

mod branchy;
mod codecs;
mod languages;

use testkit::library::{Library, Place, Result};

pub use self::languages::sql_script;
use crate::measure::{Pair, Subject};
use crate::{Row, Target};

macro_rules! rows {
    ($($name:literal => $workload:expr,)*) => {
        &[$(Row {
            name: $name,
            baseline: "native",
            prepare: |target| {
                // A compiler looks for its headers, whether or not it needs them.
                let policy = target.policy.clone().read("/usr").hide("/opt");
                let policy = policy.hide(std::env::current_dir()?);
                Ok(Pair::new($workload(Place::Domain(&policy))?, $workload(Place::Native)?).pinned(target))
            },
        }),*]
    };
}

pub const ROWS: &[Row] = rows! {
    "zlib-deflate" => codecs::zlib_deflate,
    "zlib-inflate" => codecs::zlib_inflate,
    "snappy-compress" => codecs::snappy_compress,
    "snappy-uncompress" => codecs::snappy_uncompress,
    "zstd-compress" => codecs::zstd_compress,
    "zstd-decompress" => codecs::zstd_decompress,
    "libpng-decode" => codecs::png_decode,
    "libjpeg-decode" => codecs::jpeg_decode,
    "openssl-aes-256-gcm" => codecs::aes_gcm,
    "libxml2-parse" => languages::libxml2,
    "expat-parse" => languages::expat,
    "sqlite" => languages::sqlite,
    "lua" => languages::lua,
};

pub const BRANCHY_ROWS: &[Row] = rows! {
    "javascript" => branchy::javascript,
    "regular-expression" => branchy::regular_expression,
    "compiler" => branchy::compiler,
};

/// The same code on both sides, so any ratio but 1 is the method's error.
pub const METHOD_ROWS: &[Row] = &[
    Row { name: "inflate", baseline: "itself", prepare: |on| twice(on, codecs::zlib_inflate) },
    Row { name: "sqlite", baseline: "itself", prepare: |on| twice(on, languages::sqlite) },
];

fn twice(target: &Target, workload: fn(Place) -> Workload) -> Result<Pair> {
    Ok(Pair::new(workload(Place::Native)?, workload(Place::Native)?).pinned(target))
}

type Workload = Result<Box<dyn Subject>>;

/// Opens a library, with its allocator in the state that a long-lived process has.
///
/// glibc keeps more freed memory once a large block has been freed. That has long since happened
/// in this process, so without it here the two sides would make different system calls.
pub fn open(name: impl AsRef<std::ffi::OsStr>, place: Place) -> Result<Library> {
    let mut library = Library::open(name, place)?;
    let block = library.create("malloc", &[16 << 20])?;
    library.call("free", &[block])?;
    Ok(library)
}
