//! Coding pictures with libpng's simplified API and with TurboJPEG.

use crate::library::{Library, Result};

pub const LIBPNG: &str = "libpng16.so.16";
pub const TURBOJPEG: &str = "libturbojpeg.so.0";

const PNG_FORMAT_RGB: u32 = 2;
const PNG_IMAGE_SIZE: usize = 104;
const PNG_IMAGE_VERSION: u32 = 1;
const TJPF_RGB: u64 = 0;

/// Eight-bit RGB.
#[derive(Debug, PartialEq)]
pub struct Picture {
    pub width: u64,
    pub height: u64,
    pub pixels: Vec<u8>,
}

impl Picture {
    pub fn generated(width: u64, height: u64) -> Self {
        Self { width, height, pixels: crate::input::picture(width as usize, height as usize) }
    }

    pub fn to_png(&self, png: &mut Library) -> Result<Vec<u8>> {
        let header = [0, 0, PNG_IMAGE_VERSION, self.width as u32, self.height as u32];
        let image = png.alloc(PNG_IMAGE_SIZE)?;
        png.write(image, header.map(u32::to_le_bytes).as_flattened())?;
        png.write(image + 20, &PNG_FORMAT_RGB.to_le_bytes())?;
        let room = self.pixels.len() * 2 + 1024;
        let (file, length) = (png.alloc(room)?, png.put(&room.to_le_bytes())?);
        let pixels = png.put(&self.pixels)?;
        png.expect(1, "png_image_write_to_memory", &[image, file, length, 0, pixels, 0, 0])?;
        png.read(file, png.read_word(length)?)
    }

    /// `subsampling` and `flags` are TurboJPEG's `TJSAMP_*` and `TJFLAG_*`.
    pub fn to_jpeg(&self, jpeg: &mut Library, subsampling: u64, flags: u64) -> Result<Vec<u8>> {
        let handle = jpeg.create("tjInitCompress", &[])?;
        let (pixels, file, length) = (jpeg.put(&self.pixels)?, jpeg.alloc(8)?, jpeg.alloc(8)?);
        let picture = [handle, pixels, self.width, 0, self.height, TJPF_RGB];
        let args = [&picture[..], &[file, length, subsampling, 90, flags]].concat();
        jpeg.expect(0, "tjCompress2", &args)?;
        jpeg.expect(0, "tjDestroy", &[handle])?;
        jpeg.read(jpeg.read_word(file)?, jpeg.read_word(length)?)
    }
}

/// A file that is in place in a library's memory, with room for its pixels.
pub struct Decoding {
    file: u64,
    length: u64,
    /// A `png_image`, or a `tjhandle`.
    decoder: u64,
    width: u64,
    height: u64,
    pixels: u64,
}

impl Decoding {
    pub fn of_png(png: &mut Library, bytes: &[u8]) -> Result<Self> {
        let (file, length) = (png.put(bytes)?, bytes.len() as u64);
        let image = png.alloc(PNG_IMAGE_SIZE)?;
        png.write(image + 8, &PNG_IMAGE_VERSION.to_le_bytes())?;
        png.expect(1, "png_image_begin_read_from_memory", &[image, file, length])?;
        let (width, height) = (png.read_u32(image + 12)?, png.read_u32(image + 16)?);
        png.call("png_image_free", &[image])?;
        Self::new(png, [file, length, image], width.into(), height.into())
    }

    pub fn of_jpeg(jpeg: &mut Library, bytes: &[u8]) -> Result<Self> {
        let (file, length) = (jpeg.put(bytes)?, bytes.len() as u64);
        let (handle, size) = (jpeg.create("tjInitDecompress", &[])?, jpeg.alloc(8)?);
        jpeg.expect(0, "tjDecompressHeader", &[handle, file, length, size, size + 4])?;
        let (width, height) = (jpeg.read_u32(size)?, jpeg.read_u32(size + 4)?);
        Self::new(jpeg, [file, length, handle], width.into(), height.into())
    }

    fn new(library: &mut Library, source: [u64; 3], width: u64, height: u64) -> Result<Self> {
        let [file, length, decoder] = source;
        let pixels = library.alloc((width * height * 3) as usize)?;
        Ok(Self { file, length, decoder, width, height, pixels })
    }

    pub fn decode_png(&self, png: &mut Library) -> Result<()> {
        png.expect(1, "png_image_begin_read_from_memory", &[self.decoder, self.file, self.length])?;
        png.write(self.decoder + 20, &PNG_FORMAT_RGB.to_le_bytes())?;
        png.expect(1, "png_image_finish_read", &[self.decoder, 0, self.pixels, 0, 0])
    }

    pub fn decode_jpeg(&self, jpeg: &mut Library) -> Result<()> {
        let Self { file, length, decoder, width, height, pixels } = *self;
        let args = [decoder, file, length, pixels, width, 0, height, TJPF_RGB, 0];
        jpeg.expect(0, "tjDecompress2", &args)
    }

    pub fn picture(&self, library: &Library) -> Result<Picture> {
        let pixels = library.read(self.pixels, self.width * self.height * 3)?;
        Ok(Picture { width: self.width, height: self.height, pixels })
    }
}
