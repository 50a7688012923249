//! An image file's format, known by its content, and its pages.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

use super::pdf::Pdf;
use super::raster::{CONVERT, DAMAGED, PixelPermit, on_white, upright};
use super::tiff::Tiff;
use super::{heic, jpeg, orientation, png};
use crate::panics;

/// The bytes that decide a file's format. A PDF's header may lie anywhere in them.
pub(super) const SIGNATURE_BYTES: usize = 1024;

pub(super) enum Format {
    Raster(ImageFormat),
    Heic,
    Tiff,
    Pdf,
}

impl Format {
    pub(super) fn of(bytes: &[u8]) -> Result<Self> {
        let start = &bytes[..bytes.len().min(SIGNATURE_BYTES)];
        // `infer` misses BigTIFF, and any TIFF whose ninth byte is `C`.
        if matches!(start, [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..]) {
            return Ok(Self::Tiff);
        }
        // `infer` knows only some of the formats in the MP4 and Matroska containers.
        let is_container = matches!(start, [_, _, _, _, b'f', b't', b'y', b'p', ..] | [0x1a, 0x45, 0xdf, 0xa3, ..]);
        let unsupported = match infer::get(start).map_or("", |kind| kind.extension()) {
            "jpg" => return Ok(Self::Raster(ImageFormat::Jpeg)),
            "png" => return Ok(Self::Raster(ImageFormat::Png)),
            "bmp" => return Ok(Self::Raster(ImageFormat::Bmp)),
            "webp" => return Ok(Self::Raster(ImageFormat::WebP)),
            "heif" => return Ok(Self::Heic),
            _ if matches!(start, [b'P', b'1'..=b'6', b'\n' | b'\r' | b' ', ..]) => {
                return Ok(Self::Raster(ImageFormat::Pnm));
            }
            _ if infer::archive::is_pdf(start) => return Ok(Self::Pdf),
            "avif" => "AVIF",
            "gif" => "GIF",
            "jp2" => "JPEG 2000",
            "jxl" => "JPEG XL",
            "psd" => "Photoshop's format",
            "djvu" => "DjVu",
            _ if start.is_empty() => bail!("the file is empty; copy it again"),
            _ if vlft_weights::files::is_lfs_pointer(start) => bail!("it is a Git LFS pointer; run `git lfs pull`"),
            _ if is_container || infer::is_video(start) => {
                bail!("it is a video, which vlft does not train on; save some of its frames as images")
            }
            _ if start.windows(4).any(|tag| tag == b"<svg") => "SVG or a web page",
            _ => bail!("it is not JPEG, PNG, WebP, BMP, PNM, HEIC, TIFF or PDF; save it as one of those"),
        };
        bail!("it is {unsupported}, which vlft does not read; {CONVERT}")
    }
}

pub(crate) enum Document {
    Raster(Vec<u8>, ImageFormat),
    Heic(Vec<u8>),
    Tiff(Tiff),
    Pdf(Box<Pdf>),
}

impl Document {
    pub(crate) fn open(bytes: Vec<u8>) -> Result<Self> {
        panics::catch(|| {
            Ok(match Format::of(&bytes)? {
                Format::Raster(format) => Self::Raster(bytes, format),
                Format::Heic => Self::Heic(bytes),
                Format::Tiff => Self::Tiff(Tiff::open(bytes)?),
                Format::Pdf => Self::Pdf(Box::new(Pdf::open(bytes)?)),
            })
        })
    }

    /// Decodes each page, and returns their sizes.
    pub(super) fn check(bytes: Vec<u8>) -> Result<Vec<[u32; 2]>> {
        let mut document = match Format::of(&bytes)? {
            Format::Pdf => return Pdf::check(bytes),
            Format::Heic => return panics::catch(|| Ok(vec![heic::check(&bytes)?])),
            _ => Self::open(bytes)?,
        };
        (0..document.pages()).map(|page| Ok(document.page(page)?.dimensions().into())).collect()
    }

    pub(crate) fn pages(&self) -> usize {
        match self {
            Self::Raster(..) | Self::Heic(_) => 1,
            Self::Tiff(tiff) => tiff.pages(),
            Self::Pdf(pdf) => pdf.pages(),
        }
    }

    /// Decodes a page as vLLM does at inference: upright, and with transparency on white.
    pub(crate) fn page(&mut self, index: usize) -> Result<RgbImage> {
        let image = panics::catch(|| match self {
            Self::Raster(bytes, format) => decode_raster(bytes, *format),
            Self::Heic(bytes) => heic::decode(bytes),
            Self::Tiff(tiff) => tiff.page(index),
            Self::Pdf(pdf) => pdf.page(index),
        });
        if self.pages() > 1 { image.with_context(|| format!("page {}", index + 1)) } else { image }
    }
}

fn decode_raster(bytes: &[u8], format: ImageFormat) -> Result<RgbImage> {
    if let Some(kind) = (format == ImageFormat::Jpeg).then(|| jpeg::rare_kind(bytes)).flatten() {
        bail!("it is {kind}, which vlft does not read; {CONVERT}");
    }
    let bytes = &*if format == ImageFormat::Png { png::with_end(bytes) } else { bytes.into() };
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().context(DAMAGED)?;
    let _permit = PixelPermit::acquire(decoder.dimensions())?;
    if format == ImageFormat::WebP {
        // The decoder accepts a truncated file, and makes up the missing pixels.
        let length = bytes[4..].first_chunk().map(|&size| u32::from_le_bytes(size) as usize + 7);
        ensure!(length.is_some_and(|length| length <= bytes.len()), DAMAGED);
    }
    let orientation = match format {
        ImageFormat::Png => png::orientation(bytes),
        _ => orientation::of(decoder.exif_metadata().unwrap_or(None), decoder.xmp_metadata().unwrap_or(None)),
    };
    let image = match format {
        ImageFormat::Jpeg => jpeg::decode(bytes)?,
        _ => DynamicImage::from_decoder(decoder).context(DAMAGED)?,
    };
    Ok(upright(on_white(image), orientation.unwrap_or(Orientation::NoTransforms)))
}
