//! An image file's format, known by its content, and its pages.

use anyhow::{Context, Result, bail, ensure};
use image::{ImageFormat, RgbImage};

use super::pdf::Pdf;
use super::raster;
use super::tiff::Tiff;
use crate::limits::PAGES;
use crate::panics;

/// A PDF may have this much before its header.
pub(super) const SIGNATURE_BYTES: usize = 1024;

pub(super) enum Format {
    Raster(ImageFormat),
    Tiff,
    Pdf,
}

impl Format {
    pub(super) fn of(bytes: &[u8]) -> Result<Self> {
        const VIDEO: &str = "it is a video, which vlft does not train on; save some of its frames as images";
        let start = &bytes[..bytes.len().min(SIGNATURE_BYTES)];
        let has = |at: usize, signature: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(signature));
        let mentions = |word: &[u8], within: usize| (0..within).any(|at| has(at, word));
        let other = match start {
            [0xff, 0xd8, 0xff, ..] => return Ok(Self::Raster(ImageFormat::Jpeg)),
            [0x89, b'P', b'N', b'G', ..] => return Ok(Self::Raster(ImageFormat::Png)),
            [b'B', b'M', ..] => return Ok(Self::Raster(ImageFormat::Bmp)),
            [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => return Ok(Self::Tiff),
            _ if has(8, b"WEBP") => return Ok(Self::Raster(ImageFormat::WebP)),
            _ if mentions(b"%PDF-", SIGNATURE_BYTES) => return Ok(Self::Pdf),
            [] => bail!("the file is empty; copy it again"),
            _ if vlft_weights::files::is_lfs_pointer(start) => bail!("it is a Git LFS pointer; run `git lfs pull`"),
            _ if has(4, b"ftyp") && mentions(b"avif", 32) => "AVIF",
            _ if has(4, b"ftyp") && [b"heic", b"heix", b"mif1", b"msf1"].iter().any(|brand| mentions(*brand, 32)) => {
                "HEIC"
            }
            _ if [b"ftyp", b"moov", b"mdat"].iter().any(|atom| has(4, *atom)) || has(8, b"AVI ") => bail!(VIDEO),
            // Matroska, MPEG, Windows Media and Flash.
            [0x1a, 0x45, 0xdf, 0xa3, ..] | [0, 0, 1, 0xba, ..] | [0x30, 0x26, 0xb2, ..] | [b'F', b'L', b'V', ..] => {
                bail!(VIDEO)
            }
            _ if has(0, b"GIF8") => "GIF",
            _ if mentions(b"<svg", SIGNATURE_BYTES) => "SVG or a web page",
            _ => bail!("it is not JPEG, PNG, WebP, BMP, TIFF or PDF; save it as one of those"),
        };
        bail!("it is {other}, which vlft does not read; convert it to JPEG or PNG")
    }
}

pub(crate) enum Document {
    Raster(Vec<u8>, ImageFormat),
    Tiff(Tiff),
    Pdf(Box<Pdf>),
}

impl Document {
    pub(crate) fn open(bytes: Vec<u8>) -> Result<Self> {
        let document = panics::catch(|| {
            Ok(match Format::of(&bytes)? {
                Format::Raster(format) => Self::Raster(bytes, format),
                Format::Tiff => Self::Tiff(Tiff::open(bytes)?),
                Format::Pdf => Self::Pdf(Box::new(Pdf::open(bytes.into())?)),
            })
        })?;
        ensure!(document.pages() > 0, "it has no pages");
        Ok(document)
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

    /// As vLLM will see it at inference: upright, and with transparency on white.
    pub(crate) fn page(&mut self, index: usize) -> Result<RgbImage> {
        let image = panics::catch(|| match self {
            Self::Raster(bytes, format) => raster::decode(bytes, *format),
            Self::Tiff(tiff) => tiff.page(index),
            Self::Pdf(pdf) => pdf.page(index),
        });
        if self.pages() > 1 { image.with_context(|| format!("page {}", index + 1)) } else { image }
    }
}

pub(super) fn check_pages(count: usize) -> Result<()> {
    ensure!(count <= PAGES, "it has more than the limit of {PAGES} pages; split it");
    Ok(())
}
