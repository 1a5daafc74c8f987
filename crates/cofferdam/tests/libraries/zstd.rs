//! Zstandard, with its hand-written assembly and its worker threads.

use testkit::input;
use testkit::library::{Library, Place, Result};

use crate::Twins;

const ZSTD: &str = "libzstd.so.1";
const LEVEL: u64 = 100;
const CHECKSUM: u64 = 201;
const WORKERS: u64 = 400;
const JOB_SIZE: u64 = 401;
const THREADED: &[(u64, i64)] = &[(WORKERS, 3), (JOB_SIZE, 512 << 10), (CHECKSUM, 1)];

/// The output, or the name of zstd's error.
type Coded = std::result::Result<Vec<u8>, String>;

fn context(zstd: &mut Library, parameters: &[(u64, i64)]) -> Result<u64> {
    let context = zstd.create("ZSTD_createCCtx", &[])?;
    for &(parameter, value) in parameters {
        let result = zstd.call("ZSTD_CCtx_setParameter", &[context, parameter, value as u64])?;
        zstd.expect(0, "ZSTD_isError", &[result])?;
    }
    Ok(context)
}

fn code(zstd: &mut Library, how: &'static str, context: u64, data: &[u8]) -> Result<Coded> {
    const ROOM: u64 = 3 << 20;
    let (from, to) = (zstd.put(data)?, zstd.alloc(ROOM as usize)?);
    let length = zstd.call(how, &[context, to, ROOM, from, data.len() as u64])?;
    let coded = match zstd.status("ZSTD_isError", &[length])? {
        0 => Ok(zstd.read(to, length)?),
        _ => Err(zstd.text("ZSTD_getErrorName", &[length])?),
    };
    zstd.call("free", &[to]).and(Ok(coded))
}

fn compress(zstd: &mut Library, data: &[u8], parameters: &[(u64, i64)]) -> Result<Coded> {
    let context = context(zstd, parameters)?;
    let packed = code(zstd, "ZSTD_compress2", context, data)?;
    zstd.call("ZSTD_freeCCtx", &[context]).and(Ok(packed))
}

fn decompress(zstd: &mut Library, packed: &[u8]) -> Result<Coded> {
    let context = zstd.create("ZSTD_createDCtx", &[])?;
    let data = code(zstd, "ZSTD_decompressDCtx", context, packed)?;
    zstd.call("ZSTD_freeDCtx", &[context]).and(Ok(data))
}

#[test]
fn compresses_and_restores_with_each_strategy() -> Result<()> {
    let (mut zstd, data) = (Twins::open(ZSTD)?, input::mixed());
    for level in [-5, 1, 3, 5, 8, 13, 17] {
        let packed = zstd.agree(level, |z| compress(z, &data, &[(LEVEL, level)]))??;
        assert!(zstd.agree(level, |z| decompress(z, &packed))?? == data);
    }
    Ok(())
}

#[test]
fn rejects_damaged_data() -> Result<()> {
    let mut zstd = Twins::open(ZSTD)?;
    let packed = compress(&mut zstd.native, &input::mixed()[..50_000], &[(CHECKSUM, 1)])??;
    let mut rejected = 0;
    for (case, copy) in input::damaged(&packed, 24).iter().enumerate() {
        rejected += usize::from(zstd.agree(case, |z| decompress(z, copy))?.is_err());
    }
    assert!(rejected >= 18, "{rejected}");
    Ok(())
}

#[test]
fn compresses_with_worker_threads() -> Result<()> {
    let (mut zstd, data) = (Twins::open(ZSTD)?, input::mixed().repeat(4));
    let packed = zstd.agree("workers", |z| compress(z, &data, THREADED))??;
    assert!(decompress(&mut zstd.confined, &packed)?? == data);

    // That those were threads shows when it may start none.
    let mut alone = Library::open(ZSTD, Place::Domain(&testkit::policy().max_threads(1)))?;
    assert!(compress(&mut alone, &data, THREADED)?.is_err());
    Ok(())
}

#[test]
fn idle_workers_survive_cloning_and_rollback() -> Result<()> {
    let (mut zstd, data) = (Twins::open(ZSTD)?, input::mixed().repeat(3));
    let wanted = compress(&mut zstd.native, &data, THREADED)?;
    let mut original = zstd.confined;
    let context = context(&mut original, THREADED)?;
    assert!(code(&mut original, "ZSTD_compress2", context, &data)? == wanted);

    let checkpoint = original.domain().checkpoint()?;
    for mut zstd in original.clones(&checkpoint, 1).into_iter().chain([original]) {
        for _ in 0..2 {
            assert!(code(&mut zstd, "ZSTD_compress2", context, &data)? == wanted);
            zstd.call("ZSTD_freeCCtx", &[context])?;
            zstd.domain().rollback()?;
        }
    }
    Ok(())
}
