//! Reading a file into a vault, through no other memory of the process.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::{Vault, VaultBuilder};
use crate::{Error, ErrorKind, Result};

const PIECE: usize = 64 << 10;
const MAX_UNANNOUNCED: usize = 16 << 20;

pub(super) fn read(builder: &VaultBuilder, path: &Path) -> Result<Vault> {
    let unreadable = |cause: io::Error| {
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            _ => ErrorKind::System,
        };
        Error::new(kind, format!("cannot read {path:?} into a vault: {cause}"))
    };
    let mut file = File::open(path).map_err(unreadable)?;
    let announced = file.metadata().map_err(unreadable)?.len() as usize;

    // A pipe has no size, and a file in /proc or /sys has the wrong one.
    let (mut pieces, mut total) = (Vec::new(), 0);
    for capacity in [announced, 1].into_iter().chain(std::iter::repeat(PIECE)) {
        let mut piece = builder.bytes(capacity)?;
        let length = piece.write(|bytes| fill(&mut file, bytes))?.map_err(unreadable)?;
        total += length;
        pieces.push((piece, length));
        if total > announced + MAX_UNANNOUNCED {
            return Err(builder.invalid(&format!("{path:?} has no known size, and is over 16 MiB")));
        } else if length < capacity {
            break;
        }
    }
    if total == announced {
        return Ok(pieces.swap_remove(0).0);
    }
    let (mut whole, mut at) = (builder.bytes(total)?, 0);
    for (piece, length) in pieces {
        let range = at..at + length;
        whole.write(|to| piece.read(|from| to[range].copy_from_slice(&from[..length])))??;
        at += length;
    }
    Ok(whole)
}

/// Fills `bytes`, and returns less than their length only at the end of the file.
fn fill(file: &mut File, bytes: &mut [u8]) -> io::Result<usize> {
    let mut done = 0;
    while done < bytes.len() {
        match file.read(&mut bytes[done..]) {
            Ok(0) => break,
            Ok(length) => done += length,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(done)
}
