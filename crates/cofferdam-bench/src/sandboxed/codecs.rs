//! libpng and Snappy, through the examples' own wrappers.

use cofferdam::sandbox::Buffer;
use testkit::input;
use testkit::library::Result;

use super::png::{self, Picture};
use super::{processes, snappy};
use crate::measure::{Pair, Subject, repeat};

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Persistent,
    Transient,
    /// Persistent, in Regions.
    InPlace,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Compress,
    Uncompress,
}

#[derive(Clone, Copy)]
pub enum Input {
    Real,
    Random,
}

type Coder = fn(&[u8]) -> Vec<u8>;

fn decode(file: &[u8]) -> Picture {
    png::decode(file, &mut Vec::new())
}

#[cofferdam::sandbox(persistent)]
fn decode_persistent(file: &[u8], warnings: &mut Vec<String>) -> Picture {
    png::decode(file, warnings)
}

#[cofferdam::sandbox(timeout = "2s", memory = "256M")]
fn decode_transient(file: &[u8], warnings: &mut Vec<String>) -> Picture {
    png::decode(file, warnings)
}

fn code(input: &[u8], compresses: bool) -> Vec<u8> {
    if compresses { snappy::compress(input) } else { snappy::uncompress(input).unwrap_or_default() }
}

fn code_into(input: &[u8], output: &mut [u8], compresses: bool) -> usize {
    let coder = if compresses { snappy::compress_into } else { snappy::uncompress_into };
    coder(input, output).unwrap_or(0)
}

#[cofferdam::sandbox(persistent)]
fn compress_persistent(input: &[u8]) -> Vec<u8> {
    code(input, true)
}

#[cofferdam::sandbox(persistent)]
fn uncompress_persistent(input: &[u8]) -> Vec<u8> {
    code(input, false)
}

#[cofferdam::sandbox]
fn compress_transient(input: &[u8]) -> Vec<u8> {
    code(input, true)
}

#[cofferdam::sandbox]
fn uncompress_transient(input: &[u8]) -> Vec<u8> {
    code(input, false)
}

#[cofferdam::sandbox(persistent)]
fn code_in_place(input: &Buffer, output: &mut Buffer, compresses: bool) -> usize {
    code_into(input, output, compresses)
}

pub fn libpng(way: Way, size: usize) -> Result<Pair> {
    let ours = if way == Way::Transient { decode_transient } else { decode_persistent };
    let file = png_of(size);
    let ours = coding(file.clone(), move |file| ours(file, &mut Vec::new()).pixels);
    Ok(Pair::new(ours, coding(file, |file| decode(file).pixels)))
}

pub fn libpng_beside_procspawn() -> Result<Pair> {
    let (file, pool) = (png_of(64 << 10), processes::in_pool(|file: Vec<u8>| decode(&file))?);
    let ours = coding(file.clone(), |file| decode_persistent(file, &mut Vec::new()).pixels);
    Ok(Pair::new(ours, coding(file, move |file| pool.call(file.into()).pixels)))
}

pub fn snappy((way, direction, input): (Way, Direction, Input), size: usize) -> Result<Pair> {
    let (plain, compresses) = (bytes(input, size), direction == Direction::Compress);
    let input = if compresses { plain } else { snappy::compress(&plain) };
    let ours: Coder = match (way, direction) {
        (Way::InPlace, _) => return in_place(&input, size, compresses),
        (Way::Persistent, Direction::Compress) => compress_persistent,
        (Way::Persistent, Direction::Uncompress) => uncompress_persistent,
        (Way::Transient, Direction::Compress) => compress_transient,
        (Way::Transient, Direction::Uncompress) => uncompress_transient,
    };
    Ok(Pair::new(coding(input.clone(), ours), coding(input, move |input| code(input, compresses))))
}

pub fn snappy_beside_procspawn() -> Result<Pair> {
    let input = bytes(Input::Real, 64 << 10);
    let pool = processes::in_pool(|input: Vec<u8>| snappy::compress(&input))?;
    let theirs = coding(input.clone(), move |input| pool.call(input.into()));
    Ok(Pair::new(coding(input, compress_persistent), theirs))
}

fn in_place(input: &[u8], size: usize, compresses: bool) -> Result<Pair> {
    let side = |coder: fn(&Buffer, &mut Buffer, bool) -> usize| -> Result<_> {
        let (mut from, to) =
            (Buffer::new(input.len())?, Buffer::new(snappy::max_compressed_length(size))?);
        from.copy_from_slice(input);
        Ok(repeat(
            to,
            move |to| Ok(coder(&from, to, compresses)),
            |to, length| Ok(to[..length].into()),
        ))
    };
    Ok(Pair::new(
        side(code_in_place)?,
        side(|from, to, compresses| code_into(from, to, compresses))?,
    ))
}

fn coding(input: Vec<u8>, coder: impl Fn(&[u8]) -> Vec<u8> + 'static) -> Box<dyn Subject> {
    // As in any long-lived process, glibc then keeps large blocks instead of mapping each anew.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
    repeat(input, move |input| Ok(coder(input)), |_, output| Ok(output))
}

fn bytes(input: Input, size: usize) -> Vec<u8> {
    match input {
        // Snappy looks back no further than 64 KiB, so it cannot tell that this repeats.
        Input::Real => input::mixed().into_iter().cycle().take(size).collect(),
        Input::Random => input::Random::new(6).bytes(size),
    }
}

/// A square photograph-like picture whose file is within a few percent of `size`.
fn png_of(size: usize) -> Vec<u8> {
    let encode = |side: usize| {
        let pixels = input::picture(side, side);
        let pixels = pixels.chunks(3).flat_map(|rgb| [rgb[0], rgb[1], rgb[2], 255]).collect();
        png::encode(&Picture { width: side as u32, height: side as u32, pixels })
    };
    let closer =
        |side: usize, _| (side as f64 * (size as f64 / encode(side).len() as f64).sqrt()) as usize;
    encode((0..2).fold(64, closer))
}
