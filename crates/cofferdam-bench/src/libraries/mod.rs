//! Real libraries in a domain, against the same file called directly.
//!
//! Each workload is written once and runs in both places. Its input is in place before timing.

mod codecs;
mod languages;

use testkit::library::{Library, Place, Result};

pub use self::languages::sql_script;
use crate::Row;
use crate::measure::{Pair, Subject};

macro_rules! rows {
    ($($name:literal => $workload:expr,)*) => {
        &[$(Row {
            name: $name,
            baseline: "native",
            prepare: |target| {
                Ok(Pair::new($workload(Place::Domain(&target.policy))?, $workload(Place::Native)?))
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
