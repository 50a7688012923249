//! Fax-compressed pages, decoded by hayro: the `tiff` crate reads only Group 4.

use anyhow::{Context, Result, ensure};
use hayro_ccitt::{DecodeSettings, DecoderContext, EncodingMode};
use image::GrayImage;
use tiff::tags::{CompressionMethod, PhotometricInterpretation, Tag};

use super::page::{Decoder, Page, number};
use crate::image::raster::DAMAGED;

const T4_OPTIONS: Tag = Tag::Unknown(292);

pub(super) fn decode(file: &[u8], page: &Page, decoder: &mut Decoder) -> Result<GrayImage> {
    let (width, height) = decoder.dimensions()?;
    let is_group_3 = page.compression == CompressionMethod::Fax3;
    let encoding = match page.compression {
        CompressionMethod::Fax4 => EncodingMode::Group4,
        _ if is_group_3 && number(decoder, T4_OPTIONS)?.unwrap_or(0) & 1 == 1 => EncodingMode::Group3_2D,
        _ => EncodingMode::Group3_1D,
    };
    let white = if page.photometric == PhotometricInterpretation::WhiteIsZero { 255 } else { 0 };
    let mut rows = Rows { pixels: Vec::new(), width: width as usize, missing: 0, white };
    let mut left = height;
    for strip in &page.chunks {
        rows.missing = decoder.chunk_dimensions().1.min(left);
        left -= rows.missing;
        // Not strict: a received fax may have a bad line, which should not fail the page.
        let mut context = DecoderContext::new(DecodeSettings {
            columns: width,
            rows: rows.missing,
            end_of_block: true,
            end_of_line: is_group_3,
            rows_are_byte_aligned: page.compression == CompressionMethod::Huffman,
            encoding,
            strict: false,
        });
        let outcome = hayro_ccitt::decode(file.get(strip.clone()).context(DAMAGED)?, &mut rows, &mut context);
        ensure!(outcome.is_ok() && rows.missing == 0, DAMAGED);
    }
    GrayImage::from_raw(width, height, rows.pixels).context(DAMAGED)
}

struct Rows {
    pixels: Vec<u8>,
    width: usize,
    /// The rows that the strip still lacks.
    missing: u32,
    /// The grey level of a white run.
    white: u8,
}

impl hayro_ccitt::Decoder for Rows {
    fn push_row(&mut self, changes: &[u32]) {
        let Some(missing) = self.missing.checked_sub(1) else { return };
        let start = self.pixels.len();
        let mut level = self.white;
        for end in changes.iter().map(|&end| self.width.min(end as usize)).chain([self.width]) {
            self.pixels.resize(start + end, level);
            level = !level;
        }
        self.missing = missing;
    }
}
