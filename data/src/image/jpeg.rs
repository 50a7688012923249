//! JPEG. Its decoder makes up the pixels that a file lacks, so this module finds out whether any are missing.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use image::codecs::jpeg::JpegDecoder;
use image::{DynamicImage, ImageDecoder};
use zune_jpeg::zune_core::options::DecoderOptions;

use super::raster::DAMAGED;

// The markers, each of which follows a byte 0xFF.
pub(super) const SOF0: u8 = 0xc0;
const SOF2_PROGRESSIVE: u8 = 0xc2;
pub(super) const DHT: u8 = 0xc4;
pub(super) const RST0: u8 = 0xd0;
pub(super) const SOI: u8 = 0xd8;
pub(super) const EOI: u8 = 0xd9;
pub(super) const SOS: u8 = 0xda;
pub(super) const DQT: u8 = 0xdb;
pub(super) const DRI: u8 = 0xdd;

/// How many equal bytes, and how many that look like text, the coded pixels may end in by chance.
const EQUAL_BY_CHANCE: usize = 2;
const TEXT_BY_CHANCE: usize = 16;

pub(super) struct Segment<'a> {
    pub(super) marker: u8,
    /// Without the marker and the length.
    pub(super) body: &'a [u8],
    /// The offset of the byte after it.
    pub(super) end: usize,
}

/// The segments up to and with the end marker. Each is skipped whole, since a thumbnail in it has markers too.
pub(super) fn segments(bytes: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    let after = |start: usize| {
        // Stuffing, padding, restarts and the start of the image are no segments.
        let is_segment = |pair: &[u8]| pair[0] == 0xff && !matches!(pair[1], 0x00 | 0x01 | 0xd0..=0xd8 | 0xff);
        let at = start + bytes[start..].windows(2).position(is_segment)?;
        let marker = bytes[at + 1];
        if marker == EOI {
            return Some(Segment { marker, body: &[], end: at + 2 });
        }
        let end = at + 2 + usize::from(u16::from_be_bytes(*bytes[at + 2..].first_chunk()?)).max(2);
        Some(Segment { marker, body: bytes.get(at + 4..end)?, end })
    };
    std::iter::successors(after(0), move |last| if last.marker == EOI { None } else { after(last.end) })
}

pub(super) fn is_frame(marker: u8) -> bool {
    matches!(marker, 0xc0..=0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf)
}

pub(super) fn has_scan_and_end(bytes: &[u8]) -> bool {
    segments(bytes).skip_while(|segment| segment.marker != SOS).any(|segment| segment.marker == EOI)
}

/// What the decoder does not read, if the file is of such a kind.
pub(super) fn rare_kind(bytes: &[u8]) -> Option<&'static str> {
    match segments(bytes).find(|segment| is_frame(segment.marker))? {
        Segment { marker: 0xc9.., .. } => Some("an arithmetic-coded JPEG"),
        Segment { marker: 0xc3.., .. } => Some("a lossless or hierarchical JPEG"),
        Segment { body: [12, ..], .. } => Some("a 12-bit JPEG"),
        _ => None,
    }
}

pub(super) fn size(bytes: &[u8]) -> Result<(u32, u32)> {
    Ok(JpegDecoder::new(Cursor::new(bytes)).context(DAMAGED)?.dimensions())
}

/// A file without an end marker is whole if it has all its scans and no bad code, and what follows changes no pixel.
pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage> {
    let decode = |bytes: &[u8]| DynamicImage::from_decoder(JpegDecoder::new(Cursor::new(bytes))?);
    if has_scan_and_end(bytes) {
        return decode(bytes).context(DAMAGED);
    }
    let bytes = without_filler(bytes);
    ensure!(has_all_scans(bytes), DAMAGED);
    let ended = [bytes, &[0xff, EOI]].concat();
    let strict = DecoderOptions::default().set_strict_mode(true).set_max_width(usize::MAX).set_max_height(usize::MAX);
    ensure!(zune_jpeg::JpegDecoder::new_with_options(Cursor::new(&ended), strict).decode().is_ok(), DAMAGED);
    let image = decode(&ended).context(DAMAGED)?;
    // The restart marker is for a file that ends just before one.
    let noise = Vec::from_iter((0..=u8::MAX).map(|index| index.wrapping_mul(113).wrapping_add(0xb6).min(0xfe)));
    let continued = decode(&[bytes, &noise, &[0xff, RST0], &noise, &[0xff, EOI]].concat());
    ensure!(continued.is_ok_and(|continued| continued == image), DAMAGED);
    Ok(image)
}

/// Takes off padding or text, which would decode to pixels as well as anything does.
fn without_filler(bytes: &[u8]) -> &[u8] {
    fn trimmed(bytes: &[u8], is_filler: impl Fn(u8) -> bool, kept: usize) -> &[u8] {
        let filler = bytes.iter().rev().take_while(|&&byte| is_filler(byte)).count();
        &bytes[..bytes.len() - filler.saturating_sub(kept)]
    }
    let bytes = trimmed(bytes, |byte| Some(&byte) == bytes.last(), EQUAL_BY_CHANCE);
    let bytes = trimmed(bytes, |byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace(), TEXT_BY_CHANCE);
    trimmed(bytes, |byte| byte == 0xff, 0)
}

/// Whether every coefficient of every component has a scan that gives its last bit.
fn has_all_scans(bytes: &[u8]) -> bool {
    let Some(frame) = segments(bytes).find(|segment| is_frame(segment.marker)) else { return false };
    // By the component's id, a bit for each of the 64 coefficients.
    let mut finished = [0u64; 256];
    for scan in segments(bytes).filter(|segment| segment.marker == SOS) {
        let [_, components @ .., first, last, bit_positions] = scan.body else { return false };
        let coefficients = match frame.marker {
            SOF2_PROGRESSIVE if bit_positions & 15 > 0 => 0,
            SOF2_PROGRESSIVE => (*first..=63.min(*last)).map(|coefficient| 1 << coefficient).sum(),
            _ => u64::MAX,
        };
        components.iter().step_by(2).for_each(|&id| finished[usize::from(id)] |= coefficients);
    }
    frame.body.iter().skip(6).step_by(3).all(|&id| finished[usize::from(id)] == u64::MAX)
}
