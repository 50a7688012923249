//! The tags that decide how a TIFF's page is read.

use std::io::Cursor;
use std::ops::Range;

use anyhow::Result;
use image::metadata::Orientation;
use tiff::TiffError;
use tiff::decoder::ChunkType;
use tiff::tags::{CompressionMethod, PhotometricInterpretation, Tag};

use crate::image::orientation;

pub(super) type Decoder<'a> = tiff::decoder::Decoder<Cursor<&'a [u8]>>;

const XMP: Tag = Tag::Unknown(700);

pub(super) struct Page {
    pub(super) size: (u32, u32),
    /// The width and height of a tile. `None` if the page is stored in strips.
    pub(super) tile: Option<(u32, u32)>,
    /// Where each strip or tile is in the file.
    pub(super) chunks: Vec<Range<usize>>,
    pub(super) compression: CompressionMethod,
    pub(super) photometric: PhotometricInterpretation,
    /// `ExtraSamples`: 0 for a channel without meaning, 1 for premultiplied alpha, and 2 for plain alpha.
    pub(super) extra_channel: Option<u64>,
    /// How many pixels across and down share a pair of chroma samples, in YCbCr.
    pub(super) subsampling: [u64; 2],
    pub(super) is_planar: bool,
    pub(super) has_reversed_bits: bool,
    pub(super) orientation: Orientation,
}

impl Page {
    pub(super) fn read(decoder: &mut Decoder) -> Result<Self> {
        let is_tiled = decoder.get_chunk_type() == ChunkType::Tile;
        let [offsets, lengths] =
            if is_tiled { [Tag::TileOffsets, Tag::TileByteCounts] } else { [Tag::StripOffsets, Tag::StripByteCounts] };
        let chunks = numbers(decoder, offsets)?.into_iter().zip(numbers(decoder, lengths)?);
        let compression =
            CompressionMethod::from_u16_exhaustive(number(decoder, Tag::Compression)?.unwrap_or(1) as u16);
        let photometric = number(decoder, Tag::PhotometricInterpretation)?.unwrap_or(0) as u16;
        let is_jpeg = matches!(compression, CompressionMethod::JPEG | CompressionMethod::ModernJPEG);
        let orientation = match number(decoder, Tag::Orientation)? {
            Some(code) => Orientation::from_exif(code as u8),
            None => match decoder.get_tag_u8_vec(XMP) {
                Err(cut @ TiffError::IoError(_)) => return Err(cut.into()),
                xmp => xmp.ok().and_then(|xmp| orientation::in_xmp(&xmp)),
            },
        };
        Ok(Self {
            size: decoder.dimensions()?,
            tile: is_tiled.then(|| decoder.chunk_dimensions()),
            chunks: chunks.map(|(start, length)| start as usize..start.saturating_add(length) as usize).collect(),
            compression,
            photometric: PhotometricInterpretation::from_u16(photometric)
                .unwrap_or(PhotometricInterpretation::WhiteIsZero),
            extra_channel: number(decoder, Tag::ExtraSamples)?,
            subsampling: numbers(decoder, Tag::ChromaSubsampling)?.try_into().unwrap_or([2, 2]),
            is_planar: number(decoder, Tag::PlanarConfiguration)? == Some(2)
                && number(decoder, Tag::SamplesPerPixel)? > Some(1),
            // `FillOrder` does not apply to JPEG data.
            has_reversed_bits: number(decoder, Tag::FillOrder)? == Some(2) && !is_jpeg,
            orientation: orientation.unwrap_or(Orientation::NoTransforms),
        })
    }
}

/// A tag's values: none, if the page lacks it.
pub(super) fn numbers(decoder: &mut Decoder, tag: Tag) -> Result<Vec<u64>> {
    Ok(decoder.find_tag_unsigned_vec(tag)?.unwrap_or_default())
}

pub(super) fn number(decoder: &mut Decoder, tag: Tag) -> Result<Option<u64>> {
    Ok(numbers(decoder, tag)?.first().copied())
}
