//! An image file's format, known by its content, and its pages.

use anyhow::{Context, Result, bail};
use image::{ImageFormat, RgbImage};

use super::pdf::Pdf;
use super::raster;
use super::tiff::Tiff;
use crate::panics;

/// The bytes that decide a file's format. A PDF's header may lie anywhere in them.
pub(super) const SIGNATURE_BYTES: usize = 1024;

pub(super) enum Format {
    Raster(ImageFormat),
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
            _ if infer::archive::is_pdf(start) => return Ok(Self::Pdf),
            "avif" => "AVIF",
            "heif" => "HEIC",
            "gif" => "GIF",
            _ if start.is_empty() => bail!("the file is empty; copy it again"),
            _ if vlft_weights::files::is_lfs_pointer(start) => bail!("it is a Git LFS pointer; run `git lfs pull`"),
            _ if is_container || infer::is_video(start) => {
                bail!("it is a video, which vlft does not train on; save some of its frames as images")
            }
            _ if start.windows(4).any(|tag| tag == b"<svg") => "SVG or a web page",
            _ => bail!("it is not JPEG, PNG, WebP, BMP, TIFF or PDF; save it as one of those"),
        };
        bail!("it is {unsupported}, which vlft does not read; convert it to JPEG or PNG")
    }
}

pub(crate) enum Document {
    Raster(Vec<u8>, ImageFormat),
    Tiff(Tiff),
    Pdf(Box<Pdf>),
}

impl Document {
    pub(crate) fn open(bytes: Vec<u8>) -> Result<Self> {
        panics::catch(|| {
            Ok(match Format::of(&bytes)? {
                Format::Raster(format) => Self::Raster(bytes, format),
                Format::Tiff => Self::Tiff(Tiff::open(bytes)?),
                Format::Pdf => Self::Pdf(Box::new(Pdf::open(bytes.into())?)),
            })
        })
    }

    /// Decodes each page, and returns their sizes.
    pub(super) fn check(bytes: Vec<u8>) -> Result<Vec<[u32; 2]>> {
        if matches!(Format::of(&bytes)?, Format::Pdf) {
            return Pdf::check(bytes);
        }
        let mut document = Self::open(bytes)?;
        (0..document.pages()).map(|page| Ok(document.page(page)?.dimensions().into())).collect()
    }

    pub(crate) fn pages(&self) -> usize {
        match self {
            Self::Raster(..) => 1,
            Self::Tiff(tiff) => tiff.pages(),
            Self::Pdf(pdf) => pdf.pages(),
        }
    }

    /// Decodes a page as vLLM does at inference: upright, and with transparency on white.
    pub(crate) fn page(&mut self, index: usize) -> Result<RgbImage> {
        let image = panics::catch(|| match self {
            Self::Raster(bytes, format) => raster::decode(bytes, *format),
            Self::Tiff(tiff) => tiff.page(index),
            Self::Pdf(pdf) => pdf.page(index),
        });
        if self.pages() > 1 { image.with_context(|| format!("page {}", index + 1)) } else { image }
    }
}
