//! A user's program, which knows each library only through its wrappers.

use std::sync::mpsc;

use cofferdam::{ErrorKind, Function, LongDouble, Ptr, Result, c_size_of, field};

macro_rules! wrappers {
    ($($name:ident)*) => {$(
        mod $name {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
        }
    )*};
}
wrappers!(zlib png expat sqlite3 awkward);

#[test]
fn zlib_streams() -> Result<()> {
    use zlib::*;
    let (zlib, text) = (Library::open()?, b"hello ".repeat(100));
    let domain = &mut zlib.spawn()?;
    let (input, packed, output) = (domain.copy_in(&text)?, domain.alloc(100)?, domain.alloc(600)?);
    assert_eq!(zlib.crc32(domain, 0, input, 5)?, 0x3610_a686);

    let mut stream = z_stream::default();
    (stream.next_in, stream.avail_in, stream.next_out, stream.avail_out) =
        (input, 600, packed, 100);
    let (stream, version) = (domain.alloc_value(&stream)?, domain.copy_in_c_string(ZLIB_VERSION)?);
    let size = c_size_of::<z_stream>() as i32;
    assert_eq!(zlib.deflateInit_(domain, stream, Z_DEFAULT_COMPRESSION, version, size)?, Z_OK);
    assert_eq!(zlib.deflate(domain, stream, Z_FINISH)?, Z_STREAM_END);

    let (length, room) = (domain.read(stream)?.total_out, domain.alloc_value(&600)?);
    assert_eq!(zlib.uncompress(domain, output, room, packed, length)?, Z_OK);
    assert_eq!(domain.copy_out(output, 600)?, text);
    assert_eq!(zlib.deflate(domain, Ptr::at(8), Z_FINISH).unwrap_err().kind(), ErrorKind::BadRead);
    Ok(())
}

#[test]
fn png_round_trip() -> Result<()> {
    use png::*;
    let (png, pixels) = (Library::open()?, (0..24).collect::<Vec<u8>>());
    let domain = &mut png.spawn()?;
    assert_eq!(png.png_access_version_number(domain)?, PNG_LIBPNG_VER as u32);

    let blank = png_image { version: PNG_IMAGE_VERSION as u32, ..Default::default() };
    let image =
        domain.alloc_value(&png_image { width: 4, height: 2, format: PNG_FORMAT_RGB, ..blank })?;
    let (input, output) = (domain.copy_in(&pixels)?.cast(), domain.alloc::<u8>(24)?);
    let (file, size) = (domain.alloc::<u8>(1000)?.cast(), domain.alloc_value(&1000)?);
    assert_eq!(
        png.png_image_write_to_memory(domain, image, file, size, 0, input, 0, Ptr::null())?,
        1
    );

    let (image, size) = (domain.alloc_value(&blank)?, domain.read(size)?);
    assert_eq!(png.png_image_begin_read_from_memory(domain, image, file, size)?, 1);
    assert_eq!(domain.read(field!(image, png_image, width))?, 4);
    assert_eq!(
        png.png_image_finish_read(domain, image, Ptr::null(), output.cast(), 0, Ptr::null())?,
        1
    );
    assert_eq!(domain.copy_out(output, 24)?, pixels);
    Ok(())
}

#[test]
fn expat_calls_back() -> Result<()> {
    use expat::*;
    let (expat, (send, names)) = (Library::open()?, mpsc::channel());
    let domain = &mut expat.spawn()?;
    let on_start: XML_StartElementHandler =
        domain.callback(move |domain, (_, name, _)| Ok(send.send(domain.read_c_string(name)?)?))?;
    let parser = expat.XML_ParserCreate(domain, Ptr::null())?;
    expat.XML_SetStartElementHandler(domain, parser, on_start)?;
    let text = domain.copy_in(b"<a><b/></c>")?;
    assert_eq!(expat.XML_Parse(domain, parser, text, 11, XML_TRUE.into())?, XML_STATUS_ERROR);
    assert_eq!(expat.XML_GetErrorCode(domain, parser)?, XML_ERROR_TAG_MISMATCH);
    assert_eq!(names.try_iter().collect::<Vec<_>>(), [c"a".to_owned(), c"b".to_owned()]);
    assert_eq!(expat.XML_ExpatVersionInfo(domain)?.major, XML_MAJOR_VERSION);
    Ok(())
}

#[test]
fn sqlite_queries() -> Result<()> {
    use crate::sqlite3::*;
    let sqlite = Library::open()?;
    let domain = &mut sqlite.spawn()?;
    let version = sqlite.sqlite3_version(domain)?;
    assert_eq!(domain.read_c_string(version)?.to_bytes(), SQLITE_VERSION.as_bytes());

    let (name, opened) = (domain.copy_in_c_string(":memory:")?, domain.alloc(1)?);
    assert_eq!(sqlite.sqlite3_open(domain, name, opened)?, SQLITE_OK);
    let (format, word) =
        (domain.copy_in_c_string("select %Q || ? || %d")?, domain.copy_in_c_string("it's")?);
    let query = sqlite.sqlite3_mprintf(domain, format, (word, 42))?;
    let (database, prepared) = (domain.read(opened)?, domain.alloc(1)?);
    assert_eq!(
        sqlite.sqlite3_prepare_v2(domain, database, query, -1, prepared, Ptr::null())?,
        SQLITE_OK
    );
    let statement = domain.read(prepared)?;
    sqlite.sqlite3_bind_text(domain, statement, 1, name, 1, SQLITE_TRANSIENT)?;
    assert_eq!(sqlite.sqlite3_step(domain, statement)?, SQLITE_ROW);
    let text = sqlite.sqlite3_column_text(domain, statement, 0)?;
    assert_eq!(domain.read_c_string(text)?.to_bytes(), b"it's:42");
    Ok(())
}

#[test]
fn awkward_constants() {
    use awkward::*;
    assert_eq!((SHIFTED, NEGATIVE, RATIO), (1u64 << 40 | 8, -97i32, 0.25f32));
    assert_eq!((GREETING, LATIN_1), ("say \"hi\"\n", &b"caf\xe9"[..]));
    assert_eq!((FIRST, BIG, LOW, HIGH), (1, i32::MAX, -1, 16));
    assert_eq!(NOWHERE.address(), u64::MAX);
}

#[test]
fn awkward_structs() -> Result<()> {
    use awkward::*;
    let library = Library::open()?;
    let domain = &mut library.spawn()?;
    let shift: visitor =
        domain.callback(|_, (at, by): (point, level)| Ok(point { x: at.x + by as f32, ..at }))?;
    let moved = library.visit(domain, shift, point { x: 3.0, y: 4.0 })?;
    assert_eq!((moved.x, moved.y), (2.0, 4.0));

    let small = shape { corners: [moved; 2], weight: LongDouble::from(1.5), ..Default::default() };
    let large = library.grow(domain, small, 2.0)?;
    assert_eq!((large.corners[1].y, large.label[39], large.weight), (8.0, 1, 3.0.into()));

    let flags = flags { bytes_at_1: [7 << 1, 0, 0], after: 30, ..Default::default() };
    assert_eq!(library.widen(domain, number { storage: [1 << 40] }, flags)?, (1 << 40) + 37);

    assert_eq!(library.unwrap(domain, real { storage: [1.5f32.to_bits()] })?, 1.5);
    let rest = wrapped_rest { storage: [2., 3.].map(f32::to_bits) };
    let half = wide { storage: [0.5f64.to_bits().into()] };
    assert_eq!(library.blend(domain, wrapped { first: 1., rest }, half)?, 2.5);
    let z = cofferdam::Complex { re: 1.0.into(), im: 2.0.into() };
    let scaled = library.scale(domain, z, cofferdam::Complex { re: 0., im: 3. })?;
    assert_eq!((scaled.re.to_f64(), scaled.im.to_f64()), (-6., 3.));

    let (at, mut value) = (domain.alloc(1)?, holder::default());
    (value.first, value.wire.length, value.spaced) = (1, 20u32.to_le_bytes(), 300);
    (value.anonymous.storage[0], value.links.next, value.type_) = (4000, at, 50_000);
    domain.write(at, &value)?;
    assert_eq!(library.sum_holder(domain, at)?, 54_322);
    Ok(())
}

#[test]
fn awkward_functions() -> Result<()> {
    let library = awkward::Library::open()?;
    let domain = &mut library.spawn()?;
    let picked: Function<awkward::operation> = library.pick(domain, true)?;
    assert_eq!(library.pick_again(domain, 1)?, picked);
    assert_eq!([domain.call(&picked, (3,))?, library.negate(domain, 3)?], [-3, -3]);
    assert_eq!(library.open_(domain, -1, 2, 1000)?, 1001);

    let (counter, motto) = (library.counter(domain)?, library.motto(domain)?);
    domain.write(counter, &6)?;
    assert_eq!([library.renamed(domain)?, library.new_name(domain)?], [6, 6]);
    assert_eq!(domain.read_c_string(motto)?.to_bytes(), b"dry");

    let kinds = domain.copy_in_c_string("idi")?;
    assert_eq!(library.add_all(domain, kinds, (1, 0.5, -4))?, -2.5);
    assert_eq!(library.add_all(domain, kinds.add(3), ())?, 0.0);
    assert_eq!(
        library.not_built(domain, Ptr::null()).unwrap_err().kind(),
        ErrorKind::MissingSymbol
    );
    Ok(())
}
