//! libpng, through its simplified API, a C driver that uses `longjmp`, and row pointers.

use std::ffi::c_void;
use std::io::{Cursor, Read};
use std::path::PathBuf;
use std::sync::Mutex;

use cofferdam::{Domain, ErrorKind, Function, Image, Ptr};
use testkit::library::{Library, Result};
use testkit::pictures::{Decoding, LIBPNG, Picture};
use testkit::{input, needs};

use crate::{Twins, ending};

const SIDE: u64 = 40;
/// The driver's `MAX_SIDE * MAX_ROW`.
const ROOM: usize = 256 * 256 * 8;

/// Each colour type, its number of channels, and its depths.
const FORMATS: [(u64, u64, &[u64]); 5] = [
    (0, 1, &[1, 2, 4, 8, 16]),
    (2, 3, &[8, 16]),
    (3, 1, &[1, 2, 4, 8]),
    (4, 2, &[8, 16]),
    (6, 4, &[8, 16]),
];

/// The rows, or libpng's complaint.
type Decoded = std::result::Result<Vec<u8>, String>;

fn driver() -> Result<Twins> {
    Twins::open(testkit::guest_library("png_driver.c", &["-lpng16"]))
}

fn decode(png: &mut Library, file: &[u8], as_rgba: bool) -> Result<Decoded> {
    let (from, to) = (png.put(file)?, png.create("malloc", &[ROOM as u64])?);
    let decoded = match png.call("decode", &[from, file.len() as u64, to, as_rgba.into()])? {
        u64::MAX => Err(png.text("last_complaint", &[])?),
        length => Ok(png.read(to, length)?),
    };
    png.call("free", &[to]).and(Ok(decoded))
}

fn decode_simply(png: &mut Library, file: &[u8]) -> Result<Picture> {
    let decoding = Decoding::of_png(png, file)?;
    decoding.decode_png(png)?;
    decoding.picture(png)
}

/// A file in every format, plain and interlaced, encoded on both sides. Each comes with its rows.
fn samples(png: &mut Twins) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let (mut samples, noise) = (Vec::new(), input::picture(128, 64));
    for (colour, channels, depths) in FORMATS {
        for (&depth, interlace) in depths.iter().flat_map(|depth| [(depth, 0), (depth, 1)]) {
            let rows = &noise[..(SIDE * SIDE * channels * depth / 8) as usize];
            let file = png.agree((colour, depth, interlace), |png| {
                let (from, to) = (png.put(rows)?, png.alloc(1 << 16)?);
                let args = [from, SIDE, colour, depth, interlace, to, 1 << 16];
                let length = png.call("encode", &args)?;
                assert_ne!(length, u64::MAX, "{}", png.text("last_complaint", &[])?);
                png.read(to, length)
            })?;
            samples.push((file, rows.to_vec()));
        }
    }
    Ok(samples)
}

/// The names and contents of PngSuite's images.
fn suite(folder: PathBuf) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "png") {
            files.push((path.display().to_string(), std::fs::read(path)?));
        }
    }
    assert!(!files.is_empty(), "the PngSuite folder has no images");
    Ok(files)
}

#[test]
fn encodes_and_decodes_every_colour_type() -> Result<()> {
    let mut png = driver()?;
    for (case, (file, rows)) in samples(&mut png)?.iter().enumerate() {
        assert!(png.agree(case, |png| decode(png, file, false))?? == *rows, "{case}");
        png.agree(case, |png| decode(png, file, true))??;
        png.agree(case, |png| decode_simply(png, file))?;
    }
    let picture = Picture::generated(301, 200);
    let file = png.agree("simplified", |png| picture.to_png(png))?;
    assert!(decode_simply(&mut png.confined, &file)? == picture);
    Ok(())
}

#[test]
fn decodes_all_of_pngsuite() -> Result<()> {
    let (folder, mut png) = (needs::data("pngsuite"), driver()?);
    for (name, file) in suite(folder)? {
        png.agree(&name, |png| decode(png, &file, false))??;
        png.agree(&name, |png| decode(png, &file, true))??;
        png.agree(&name, |png| decode_simply(png, &file))?;
    }
    Ok(())
}

#[test]
fn jumps_out_of_damaged_files() -> Result<()> {
    let mut png = driver()?;
    let ours = samples(&mut png)?.into_iter().map(|(file, _)| ("a sample".into(), file));
    let mut complaints = std::collections::BTreeSet::new();
    for (name, file) in ours.chain(input::shared("pngsuite").map_or(Ok(Vec::new()), suite)?) {
        for (case, copy) in input::damaged(&file, 8).iter().enumerate() {
            complaints.extend(png.agree((&name, case), |png| decode(png, copy, true))?.err());
        }
        png.agree(&name, |png| decode(png, &file, true))??;
    }
    assert!(complaints.len() >= 8, "{complaints:?}");
    Ok(())
}

/// Drives the low-level API from the host, which supplies the file through a callback.
fn read_rows(png: &Image, domain: &mut Domain, file: &[u8]) -> Result<Vec<u8>> {
    type Handle = Ptr<c_void>;
    type Reader = fn(Handle, Ptr<u8>, usize);
    let (null, file) = (Handle::null(), Mutex::new(Cursor::new(file.to_vec())));
    let reader = domain.callback::<Reader>(move |guest, (_, buffer, length)| {
        let mut bytes = vec![0; length];
        file.lock().unwrap().read_exact(&mut bytes)?;
        Ok(guest.write_slice(buffer, &bytes)?)
    })?;
    let unary = |name| png.function::<fn(Handle) -> Handle>(name);
    let binary = |name| png.function::<fn(Handle, Handle) -> usize>(name);

    let version = domain.call(&unary("png_get_libpng_ver")?, (null,))?;
    let create =
        png.function::<fn(Handle, Handle, Handle, Handle) -> Handle>("png_create_read_struct")?;
    let state = domain.call(&create, (version, null, null, null))?;
    let info = domain.call(&unary("png_create_info_struct")?, (state,))?;
    let set_reader = png.function::<fn(Handle, Handle, Function<Reader>)>("png_set_read_fn")?;
    domain.call(&set_reader, (state, null, reader))?;
    domain.call(&binary("png_read_info")?, (state, info))?;
    let height = domain.call(&binary("png_get_image_height")?, (state, info))? as u32;
    let width = domain.call(&binary("png_get_rowbytes")?, (state, info))?;

    let rows = (0..height).map(|_| domain.alloc::<u8>(width));
    let rows = rows.collect::<cofferdam::Result<Vec<_>>>()?;
    let pointers = domain.copy_in(&rows)?;
    domain.call(&png.function::<fn(Handle, Ptr<Ptr<u8>>)>("png_read_image")?, (state, pointers))?;
    let rows = rows.iter().map(|&row| domain.copy_out(row, width));
    Ok(rows.collect::<cofferdam::Result<Vec<_>>>()?.concat())
}

#[test]
fn fills_the_hosts_row_pointers() -> Result<()> {
    let png = testkit::open(LIBPNG);
    let mut domain = png.spawn()?;
    for (file, rows) in samples(&mut driver()?)? {
        // With no `setjmp` to return to, libpng aborts.
        let mut damaged = file.clone();
        damaged[17] ^= 1;
        assert_eq!(ending(read_rows(&png, &mut domain, &damaged)), ErrorKind::Abort);
        assert_eq!(ending(read_rows(&png, &mut domain, &file[..60])), ErrorKind::Callback);
        assert!(read_rows(&png, &mut domain, &file)? == rows);
    }
    Ok(())
}
