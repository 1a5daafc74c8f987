//! Compression, pictures and encryption: long loops, with few calls.

use testkit::input;
use testkit::library::{Library, Place, Result};
use testkit::pictures::{Decoding, LIBPNG, Picture, TURBOJPEG};

use super::{Workload, open};
use crate::measure::repeat;

const ZLIB: &str = "libz.so.1";
const SNAPPY: &str = "libsnappy.so.1";
const ZSTD: &str = "libzstd.so.1";

/// Room for the mixed input, however badly it compresses.
const ROOM: u64 = 1 << 20;

/// An input and room for the output, in a library's memory.
#[derive(Clone, Copy)]
struct Buffers {
    from: u64,
    length: u64,
    to: u64,
    /// A `size_t` for the library to read the room from, and write the output's length to.
    written: u64,
}

/// Fills the output buffer, and returns its length.
type Coder = fn(&mut Library, Buffers) -> Result<u64>;

impl Buffers {
    fn new(library: &mut Library, input: &[u8]) -> Result<Self> {
        let (from, to) = (library.put(input)?, library.alloc(ROOM as usize)?);
        Ok(Self { from, length: input.len() as u64, to, written: library.alloc(8)? })
    }

    /// Calls a function that reports through `written`, and returns zero if all is well.
    fn fill(self, library: &mut Library, function: &'static str, args: &[u64]) -> Result<u64> {
        library.write_word(self.written, ROOM)?;
        library.expect(0, function, args)?;
        library.read_word(self.written)
    }
}

fn coding(name: &str, place: Place, input: &[u8], coder: Coder) -> Workload {
    let mut library = open(name, place)?;
    let buffers = Buffers::new(&mut library, input)?;
    let output = move |library: &mut Library, length| library.read(buffers.to, length);
    Ok(repeat(library, move |library| coder(library, buffers), output))
}

fn compressed(name: &str, compress: Coder) -> Result<Vec<u8>> {
    let mut native = coding(name, Place::Native, &input::mixed(), compress)?;
    native.time(1)?;
    native.output()
}

fn deflate(zlib: &mut Library, b: Buffers) -> Result<u64> {
    b.fill(zlib, "compress", &[b.to, b.written, b.from, b.length])
}

pub fn zlib_deflate(place: Place) -> Workload {
    coding(ZLIB, place, &input::mixed(), deflate)
}

pub fn zlib_inflate(place: Place) -> Workload {
    coding(ZLIB, place, &compressed(ZLIB, deflate)?, |zlib, b| {
        b.fill(zlib, "uncompress", &[b.to, b.written, b.from, b.length])
    })
}

fn snap(snappy: &mut Library, b: Buffers) -> Result<u64> {
    b.fill(snappy, "snappy_compress", &[b.from, b.length, b.to, b.written])
}

pub fn snappy_compress(place: Place) -> Workload {
    coding(SNAPPY, place, &input::mixed(), snap)
}

pub fn snappy_uncompress(place: Place) -> Workload {
    coding(SNAPPY, place, &compressed(SNAPPY, snap)?, |snappy, b| {
        b.fill(snappy, "snappy_uncompress", &[b.from, b.length, b.to, b.written])
    })
}

fn zstd_length(result: u64) -> Result<u64> {
    if result <= ROOM { Ok(result) } else { Err(format!("zstd error {}", result as i64).into()) }
}

fn zstd_level_3(zstd: &mut Library, b: Buffers) -> Result<u64> {
    zstd_length(zstd.call("ZSTD_compress", &[b.to, ROOM, b.from, b.length, 3])?)
}

pub fn zstd_compress(place: Place) -> Workload {
    coding(ZSTD, place, &input::mixed(), zstd_level_3)
}

pub fn zstd_decompress(place: Place) -> Workload {
    coding(ZSTD, place, &compressed(ZSTD, zstd_level_3)?, |zstd, b| {
        zstd_length(zstd.call("ZSTD_decompress", &[b.to, ROOM, b.from, b.length])?)
    })
}

/// A photograph, as a JPEG file.
fn photograph() -> Result<Vec<u8>> {
    const TJSAMP_420: u64 = 2;
    let generated = || {
        let mut jpeg = Library::open(TURBOJPEG, Place::Native)?;
        Picture::generated(960, 640).to_jpeg(&mut jpeg, TJSAMP_420, 0)
    };
    input::corpus_file("fireworks.jpeg").map_or_else(generated, Ok)
}

pub fn jpeg_decode(place: Place) -> Workload {
    let mut jpeg = open(TURBOJPEG, place)?;
    let decoding = Decoding::of_jpeg(&mut jpeg, &photograph()?)?;
    Ok(repeat(
        (jpeg, decoding),
        |(jpeg, decoding)| decoding.decode_jpeg(jpeg),
        |(jpeg, decoding), ()| Ok(decoding.picture(jpeg)?.pixels),
    ))
}

pub fn png_decode(place: Place) -> Workload {
    let mut jpeg = Library::open(TURBOJPEG, Place::Native)?;
    let source = Decoding::of_jpeg(&mut jpeg, &photograph()?)?;
    source.decode_jpeg(&mut jpeg)?;
    let file = source.picture(&jpeg)?.to_png(&mut Library::open(LIBPNG, Place::Native)?)?;

    let mut png = open(LIBPNG, place)?;
    let decoding = Decoding::of_png(&mut png, &file)?;
    Ok(repeat(
        (png, decoding),
        |(png, decoding)| decoding.decode_png(png),
        |(png, decoding), ()| Ok(decoding.picture(png)?.pixels),
    ))
}

/// Seals the input as TLS would: in records of 16 KiB, each with its own nonce and tag.
pub fn aes_gcm(place: Place) -> Workload {
    const RECORD: u64 = 16 << 10;
    const TAG: u64 = 16;
    const EVP_CTRL_GCM_GET_TAG: u64 = 0x10;

    let mut crypto = open("libcrypto.so.3", place)?;
    let b = Buffers::new(&mut crypto, &input::mixed())?;
    let records = b.length / RECORD;
    let mut random = input::Random::new(5);
    let key = crypto.put(&random.bytes(32))?;
    let nonces = crypto.put(&random.bytes(records as usize * 12))?;
    let context = crypto.create("EVP_CIPHER_CTX_new", &[])?;
    let cipher = crypto.create("EVP_aes_256_gcm", &[])?;
    crypto.expect(1, "EVP_EncryptInit_ex", &[context, cipher, 0, key, 0])?;

    let seal = move |crypto: &mut Library| {
        (0..records).try_for_each(|record| {
            let (from, to) = (b.from + record * RECORD, b.to + record * (RECORD + TAG));
            crypto.expect(1, "EVP_EncryptInit_ex", &[context, 0, 0, 0, nonces + record * 12])?;
            crypto.expect(1, "EVP_EncryptUpdate", &[context, to, b.written, from, RECORD])?;
            crypto.expect(1, "EVP_EncryptFinal_ex", &[context, to + RECORD, b.written])?;
            let get_tag = [context, EVP_CTRL_GCM_GET_TAG, TAG, to + RECORD];
            crypto.expect(1, "EVP_CIPHER_CTX_ctrl", &get_tag)
        })
    };
    Ok(repeat(crypto, seal, move |crypto, ()| crypto.read(b.to, records * (RECORD + TAG))))
}
