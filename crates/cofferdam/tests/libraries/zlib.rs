//! zlib, at one go and as a stream.

use std::ffi::c_void;

use cofferdam::{Function, Ptr, c_size_of, c_struct, field};
use testkit::input;
use testkit::library::{Library, Result};

use crate::{Twins, native};

const ZLIB: &str = "libz.so.1";
const ROOM: usize = 1 << 20;
const Z_OK: i32 = 0;
const Z_STREAM_END: i32 = 1;
const Z_DATA_ERROR: i32 = -3;
const Z_FINISH: i32 = 4;

/// Calls `compress2` or `uncompress`.
fn code(z: &mut Library, how: &'static str, data: &[u8], level: u64) -> Result<(i32, Vec<u8>)> {
    let (from, to, length) = (z.put(data)?, z.alloc(ROOM)?, z.put(&ROOM.to_le_bytes())?);
    let status = z.status(how, &[to, length, from, data.len() as u64, level])?;
    Ok((status, z.read(to, z.read_word(length)?)?))
}

#[test]
fn compresses_and_restores_at_each_level() -> Result<()> {
    let (mut zlib, data) = (Twins::open(ZLIB)?, input::mixed());
    for level in [0, 1, 6, 9] {
        let (_, packed) = zlib.agree(level, |z| code(z, "compress2", &data, level))?;
        let restored = zlib.agree(level, |z| code(z, "uncompress", &packed, 0))?;
        assert!(restored == (Z_OK, data.clone()));
    }
    Ok(())
}

#[test]
fn computes_checksums() -> Result<()> {
    let (mut zlib, data) = (Twins::open(ZLIB)?, input::mixed());
    for function in ["crc32", "adler32"] {
        zlib.agree(function, |z| {
            let at = z.put(&data)?;
            let sum = |length| z.call(function, &[1, at + length % 7, length]);
            (0..80).chain([5553, 400_000]).map(sum).collect::<Result<Vec<_>>>()
        })?;
    }
    Ok(())
}

#[test]
fn rejects_damaged_data() -> Result<()> {
    let mut zlib = Twins::open(ZLIB)?;
    let (_, packed) = code(&mut zlib.native, "compress2", &input::mixed()[..20_000], 6)?;
    let mut rejected = 0;
    for (case, copy) in input::damaged(&packed, 24).iter().enumerate() {
        let (status, _) = zlib.agree(case, |z| code(z, "uncompress", copy, 0))?;
        rejected += usize::from(status != Z_OK);
    }
    assert!(rejected >= 20, "{rejected}");
    Ok(())
}

c_struct! {
    #[derive(Default)]
    struct Stream {
        next_in: Ptr<u8>,
        avail_in: u32,
        total_in: u64,
        next_out: Ptr<u8>,
        avail_out: u32,
        total_out: u64,
        msg: Ptr<u8>,
        state: Ptr<c_void>,
        zalloc: Function<fn(Ptr<c_void>, u32, u32) -> Ptr<c_void>>,
        zfree: Function<fn(Ptr<c_void>, Ptr<c_void>)>,
        opaque: Ptr<c_void>,
        data_type: i32,
        adler: u64,
        reserved: u64,
    }
}

/// Runs `data` through a `z_stream` in small pieces. Returns the output, or zlib's complaint.
fn stream(direction: &str, data: &[u8]) -> Result<std::result::Result<Vec<u8>, (i32, String)>> {
    const PIECE: usize = 3001;
    let zlib = testkit::open(ZLIB);
    let step = zlib.function::<fn(Ptr<Stream>, i32) -> i32>(direction)?;
    let mut domain = zlib.spawn()?;
    let version = domain.call(&zlib.function::<fn() -> Ptr<u8>>("zlibVersion")?, ())?;
    let (stream, size) = (domain.alloc_value(&Stream::default())?, c_size_of::<Stream>() as i32);
    let started = if direction == "deflate" {
        let start = zlib.function::<fn(Ptr<Stream>, i32, Ptr<u8>, i32) -> i32>("deflateInit_")?;
        domain.call(&start, (stream, 6, version, size))?
    } else {
        let start = zlib.function::<fn(Ptr<Stream>, Ptr<u8>, i32) -> i32>("inflateInit_")?;
        domain.call(&start, (stream, version, size))?
    };
    assert_eq!(started, Z_OK);

    let (from, to) = (domain.alloc::<u8>(PIECE)?, domain.alloc::<u8>(PIECE)?);
    let (mut pieces, mut output) = (data.chunks(PIECE), Vec::new());
    loop {
        let mut fields = domain.read(stream)?;
        if fields.avail_in == 0 {
            let piece = pieces.next().unwrap_or_default();
            domain.write_slice(from, piece)?;
            (fields.next_in, fields.avail_in) = (from, piece.len() as u32);
        }
        domain.write(stream, &Stream { next_out: to, avail_out: PIECE as u32, ..fields })?;
        let flush = if direction == "deflate" && pieces.len() == 0 { Z_FINISH } else { 0 };
        let status = domain.call(&step, (stream, flush))?;
        let room = domain.read(field!(stream, Stream, avail_out))?;
        output.extend(domain.copy_out(to, PIECE - room as usize)?);
        match status {
            Z_OK => {}
            Z_STREAM_END => break,
            _ => {
                let message = domain.read_c_string(domain.read(stream)?.msg)?;
                return Ok(Err((status, message.into_string()?)));
            }
        }
    }
    assert_eq!(domain.read(stream)?.total_in, data.len() as u64);
    let end = zlib.function::<fn(Ptr<Stream>) -> i32>(&format!("{direction}End"))?;
    assert_eq!(domain.call(&end, (stream,))?, Z_OK);
    Ok(Ok(output))
}

#[test]
fn streams_through_a_struct() -> Result<()> {
    let data = input::mixed();
    let (_, packed) = code(&mut native(ZLIB)?, "compress2", &data, 6)?;
    assert!(stream("deflate", &data)? == Ok(packed.clone()));
    assert!(stream("inflate", &packed)? == Ok(data));
    assert_eq!(stream("inflate", b"text")?, Err((Z_DATA_ERROR, "incorrect header check".into())));
    Ok(())
}
