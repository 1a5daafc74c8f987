//! The first use: a new process opens libpng and decodes a small image. Its memory is the
//! translated code, beside the original of that code.

use std::io::{Read, Seek, Write};
use std::process::Command;

use testkit::library::{Library, Place, Result};
use testkit::pictures::{Decoding, LIBPNG, Picture};

use crate::measure::Pair;
use crate::start::{self, Disk};
use crate::{Target, code_size};

/// Makes this program the child. The name of an engine follows, or [`NATIVE`].
pub const FLAG: &str = "--cold-open-child";
const NATIVE: &str = "native";

pub fn open(target: &Target, disk: Disk) -> Result<Pair> {
    let png = Picture::generated(32, 32).to_png(&mut Library::open(LIBPNG, Place::Native)?)?;
    let mut file = tempfile::tempfile()?;
    file.write_all(&png)?;
    let side = |engine: &str| -> Result<_> {
        let mut child = Command::new(std::env::current_exe()?);
        child.args([FLAG, engine]);
        let file = file.try_clone()?;
        start::subject(child, disk, move || Ok((&file).rewind().and(file.try_clone())?.into()))
    };
    let code = code_size::of(|| pixels_of(&png, Place::Domain(&target.policy)).map(drop))?;
    Ok(Pair::new(side(target.engine)?, side(NATIVE)?).with_bytes(code))
}

/// Turns the PNG file on standard input into pixels on standard output.
pub fn child(engine: &str) -> Result<()> {
    let target = Target::all().find(|target| target.engine == engine);
    let place = match &target {
        Some(target) => Place::Domain(&target.policy),
        None if engine == NATIVE => Place::Native,
        None => return Err(format!("unknown engine {engine:?}").into()),
    };
    let mut file = Vec::new();
    std::io::stdin().read_to_end(&mut file)?;
    Ok(std::io::stdout().write_all(&pixels_of(&file, place)?)?)
}

fn pixels_of(file: &[u8], place: Place<'_>) -> Result<Vec<u8>> {
    let mut png = Library::open(LIBPNG, place)?;
    let decoding = Decoding::of_png(&mut png, file)?;
    decoding.decode_png(&mut png)?;
    Ok(decoding.picture(&png)?.pixels)
}
