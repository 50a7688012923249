//! A TIFF's pages, with the kinds that scanners write and the `image` crate does not read.

mod colors;
mod directory;
mod fax;
mod old_jpeg;
mod page;

use std::io::{Cursor, ErrorKind};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use image::{DynamicImage, GenericImageView, ImageError, RgbImage, imageops};
use tiff::TiffError;
use tiff::decoder::Limits;
use tiff::tags::{CompressionMethod as Compression, PhotometricInterpretation as Photometric, Tag};

use super::raster::{CONVERT, DAMAGED, PixelPermit, check_pages, check_pixels, on_white, upright};
use crate::limits::PAGES;
use directory::Directory;
use page::{Decoder, Page};

/// The decoders read only a file's first page, fail on some tiles, and know few kinds of colour. So `bytes` is patched
/// for each page: the header points to it, its tiles become strips, and rare colours are relabelled as grey.
pub(crate) struct Tiff {
    bytes: Vec<u8>,
    /// The offset of each page's image file directory, which holds its tags.
    directories: Vec<u64>,
}

impl Tiff {
    pub(super) fn open(mut bytes: Vec<u8>) -> Result<Self> {
        let mut next = Directory::first(&mut bytes);
        for _ in 0..PAGES {
            let Some(offset) = next else { break };
            let mut directory = Directory::at(&mut bytes, offset);
            old_jpeg::complete_tags(&mut directory);
            next = directory.next();
        }
        let mut decoder = Decoder::new(Cursor::new(&bytes)).map_err(unreadable)?;
        let mut directories = Vec::new();
        for count in 1.. {
            check_pages(count)?;
            // Bit 0 marks a thumbnail and bit 2 a mask. Neither is a page.
            let kind: u32 = decoder.find_tag_unsigned(Tag::NewSubfileType).context(DAMAGED)?.unwrap_or(0);
            if kind & 0b101 == 0 {
                directories.push(decoder.ifd_pointer().context(DAMAGED)?.0);
            }
            if !decoder.more_images() {
                break;
            }
            decoder.next_image().map_err(unreadable)?;
        }
        ensure!(!directories.is_empty(), "it has only a thumbnail, as a camera's raw file does; convert it to JPEG");
        Ok(Self { bytes, directories })
    }

    pub(super) fn pages(&self) -> usize {
        self.directories.len()
    }

    /// Decoding patches the page's bytes, so each page can be decoded only once.
    pub(super) fn page(&mut self, index: usize) -> Result<RgbImage> {
        let offset = *self.directories.get(index).context(DAMAGED)?;
        Directory::at(&mut self.bytes, offset).make_first();
        let mut page = Page::read(&mut self.decoder()?).context(DAMAGED)?;
        check_pixels(page.size)?;
        check_compression(page.compression)?;
        let stored_size = self.stack_tiles(&page, offset)?;
        let _permit = PixelPermit::acquire(stored_size)?;
        self.prepare_chunks(&mut page)?;
        ensure!(self.decoder()?.dimensions()? == stored_size, DAMAGED);

        let stored = self.decode(&page, offset).map_err(unreadable)?;
        let image = match stored {
            _ if page.extra_channel != Some(1) => on_white(stored),
            premultiplied => colors::premultiplied_on_white(&premultiplied.into_rgba8()),
        };
        let image = page.tile.map(|tile| arrange_tiles(&image, tile, page.size)).unwrap_or(image);
        Ok(upright(image, page.orientation))
    }

    fn decoder(&self) -> Result<Decoder<'_>> {
        let decoder = Decoder::new(Cursor::new(&self.bytes[..])).context(DAMAGED)?;
        // A strip may be as large as the file.
        let mut limits = Limits::default();
        limits.intermediate_buffer_size = usize::MAX;
        Ok(decoder.with_limits(limits))
    }

    /// Relabels a page's tiles as the strips of an image that is one tile wide, and returns the size that it then has.
    fn stack_tiles(&mut self, page: &Page, offset: u64) -> Result<(u32, u32)> {
        let Some((width, rows)) = page.tile else { return Ok(page.size) };
        let tiles = page.size.0.div_ceil(width) * page.size.1.div_ceil(rows);
        let height = tiles.saturating_mul(rows);
        let mut directory = Directory::at(&mut self.bytes, offset);
        directory.rename(Tag::TileOffsets, Tag::StripOffsets);
        directory.rename(Tag::TileByteCounts, Tag::StripByteCounts);
        directory.rename(Tag::TileLength, Tag::RowsPerStrip);
        for (tag, value) in [(Tag::ImageWidth, width), (Tag::ImageLength, height), (Tag::RowsPerStrip, rows)] {
            directory.set(tag, value);
        }
        Ok((width, height))
    }

    /// Checks where the strips lie, and puts their bits in the usual order.
    fn prepare_chunks(&mut self, page: &mut Page) -> Result<()> {
        let length = self.bytes.len();
        // Some programs overstate a strip's length. The other decoders notice if pixels are missing, but these do not.
        let is_unchecked = is_fax(page) || page.compression == Compression::ModernJPEG;
        ensure!(!is_unchecked || page.chunks.iter().all(|chunk| chunk.end <= length), DAMAGED);
        page.chunks.iter_mut().for_each(|chunk| *chunk = chunk.start.min(length)..chunk.end.min(length));
        ensure!(page.chunks.iter().map(Range::len).sum::<usize>() <= length, DAMAGED);
        for chunk in page.chunks.iter().filter(|_| page.has_reversed_bits) {
            self.bytes[chunk.clone()].iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        Ok(())
    }

    fn decode(&mut self, page: &Page, offset: u64) -> Result<DynamicImage> {
        if is_fax(page) {
            return Ok(fax::decode(&self.bytes, page, &mut self.decoder()?)?.into());
        }
        if page.compression == Compression::JPEG {
            return old_jpeg::decode(&self.bytes, page, &mut self.decoder()?);
        }
        if colors::is_common(page, &mut self.decoder()?) {
            return colors::decode_common(&self.bytes);
        }
        let grey = Photometric::BlackIsZero.to_u16().into();
        Directory::at(&mut self.bytes, offset).set(Tag::PhotometricInterpretation, grey);
        Ok(colors::decode_relabelled(page, &mut self.decoder()?)?.into())
    }
}

fn is_fax(page: &Page) -> bool {
    matches!(page.compression, Compression::Huffman | Compression::Fax3 | Compression::Fax4)
        && page.photometric != Photometric::RGBPalette
}

fn check_compression(compression: Compression) -> Result<()> {
    let name = match compression.to_u16() {
        1..=8 | 32773 | 32946 | 50000 | 50001 => return Ok(()),
        9 | 34661 => "JBIG".into(),
        33003..=33005 | 34712 => "JPEG 2000".into(),
        34887 => "LERC".into(),
        34925 => "LZMA".into(),
        50002 | 52546 => "JPEG XL".into(),
        other => format!("method {other}"),
    };
    bail!("it is a TIFF that is compressed with {name}, which vlft does not read; {CONVERT}")
}

/// Says whether the file ends too early, or else what is known of the cause.
fn unreadable(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    let io_error = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(TiffError::IoError(cause)), _) | (_, Some(ImageError::IoError(cause))) => Some(cause.kind()),
        _ => None,
    };
    match error.to_string() {
        cause if cause.contains(DAMAGED) => error,
        _ if io_error == Some(ErrorKind::UnexpectedEof) => anyhow!(DAMAGED),
        cause => anyhow!("vlft cannot read this TIFF ({cause}); {CONVERT}"),
    }
}

/// Lays out a page from `stack`, which has its tiles below each other, row by row.
fn arrange_tiles(stack: &RgbImage, (tile_width, tile_height): (u32, u32), (width, height): (u32, u32)) -> RgbImage {
    let mut page = RgbImage::new(width, height);
    let across = width.div_ceil(tile_width);
    for index in 0..stack.height() / tile_height {
        let tile = stack.view(0, index * tile_height, tile_width, tile_height);
        let [x, y] = [index % across * tile_width, index / across * tile_height];
        imageops::replace(&mut page, &*tile, x.into(), y.into());
    }
    page
}
