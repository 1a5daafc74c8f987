//! libjpeg-turbo, whose inner loops are vector assembly, through both of its APIs.

use testkit::input;
use testkit::library::{Library, Result};
use testkit::pictures::{Decoding, Picture, TURBOJPEG};

use crate::{Twins, native};

const TJSAMP_420: u64 = 2;
const TJFLAG_FASTDCT: u64 = 2048;
const TJFLAG_PROGRESSIVE: u64 = 16384;

fn driver() -> Result<Twins> {
    Twins::open(testkit::guest_library("jpeg_driver.c", &["-ljpeg"]))
}

/// Returns the pixels, or the code of libjpeg's error.
fn decode(
    jpeg: &mut Library,
    file: &[u8],
    method: u64,
) -> Result<std::result::Result<Vec<u8>, i64>> {
    const ROOM: u64 = 2 << 20;
    let (from, to) = (jpeg.put(file)?, jpeg.create("malloc", &[ROOM])?);
    let decoded = match jpeg.call("decode", &[from, file.len() as u64, to, ROOM, method])? as i64 {
        error @ ..0 => Err(-error),
        length => Ok(jpeg.read(to, length as u64)?),
    };
    jpeg.call("free", &[to]).and(Ok(decoded))
}

#[test]
fn encodes_and_decodes_each_subsampling() -> Result<()> {
    let (mut jpeg, original) = (Twins::open(TURBOJPEG)?, Picture::generated(203, 117));
    for subsampling in 0..6 {
        for flags in [0, TJFLAG_FASTDCT, TJFLAG_PROGRESSIVE] {
            let case = (subsampling, flags);
            let file = jpeg.agree(case, |jpeg| original.to_jpeg(jpeg, subsampling, flags))?;
            let picture = jpeg.agree(case, |jpeg| {
                let decoding = Decoding::of_jpeg(jpeg, &file)?;
                decoding.decode_jpeg(jpeg)?;
                decoding.picture(jpeg)
            })?;
            assert_eq!((picture.width, picture.height), (original.width, original.height));
        }
    }
    Ok(())
}

#[test]
fn decodes_with_integer_and_floating_point_transforms() -> Result<()> {
    let mut jpeg = driver()?;
    let generated = Picture::generated(320, 200).to_jpeg(&mut native(TURBOJPEG)?, TJSAMP_420, 0)?;
    for file in input::corpus_file("fireworks.jpeg").into_iter().chain([generated]) {
        for method in 0..3 {
            let pixels = jpeg.agree(method, |jpeg| decode(jpeg, &file, method))?.unwrap();
            assert!(pixels.len() >= 320 * 200 * 3);
        }
    }
    Ok(())
}

#[test]
fn jumps_out_of_damaged_files() -> Result<()> {
    let mut jpeg = driver()?;
    let file = Picture::generated(64, 64).to_jpeg(&mut native(TURBOJPEG)?, TJSAMP_420, 0)?;
    let mut errors = std::collections::BTreeSet::new();
    for (case, copy) in input::damaged(&file, 120).iter().enumerate() {
        errors.extend(jpeg.agree(case, |jpeg| decode(jpeg, copy, 0))?.err());
    }
    assert!(errors.len() >= 3, "{errors:?}");
    Ok(())
}
