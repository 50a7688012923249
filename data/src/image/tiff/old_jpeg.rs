//! Compression 6, which office scanners still write: a JPEG file in pieces, which are put together here.
//!
//! The JPEG's header is at `JPEGInterchangeFormat`, or at the start of the first strip, or only its tables are
//! there, in tags. The strips hold the coded pixels, with or without restart markers between them.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, RgbImage, imageops};
use tiff::tags::Tag;

use super::directory::Directory;
use super::page::{Decoder, Page, number, numbers};
use crate::image::jpeg::{self, DHT, DQT, DRI, EOI, RST0, SOF0, SOI, SOS, Segment};
use crate::image::raster::DAMAGED;

const INTERCHANGE_FORMAT: Tag = Tag::Unknown(513);
const INTERCHANGE_FORMAT_LENGTH: Tag = Tag::Unknown(514);
const RESTART_INTERVAL: Tag = Tag::Unknown(515);
const QUANTIZATION_TABLES: Tag = Tag::Unknown(519);
const DC_TABLES: Tag = Tag::Unknown(520);
const AC_TABLES: Tag = Tag::Unknown(521);

/// Some scanners leave out what the JPEG file says itself, and the `tiff` crate refuses such a page.
pub(super) fn complete_tags(directory: &mut Directory) {
    if !directory.has(INTERCHANGE_FORMAT) {
        return;
    }
    if !directory.has(Tag::SamplesPerPixel) {
        directory.set(Tag::BitsPerSample, 8);
    }
    if !directory.has(Tag::StripOffsets) && !directory.has(Tag::TileOffsets) {
        directory.rename(INTERCHANGE_FORMAT, Tag::StripOffsets);
        directory.rename(INTERCHANGE_FORMAT_LENGTH, Tag::StripByteCounts);
        directory.set(Tag::RowsPerStrip, u32::MAX);
    }
}

pub(super) fn decode(file: &[u8], page: &Page, decoder: &mut Decoder) -> Result<DynamicImage> {
    ensure!(!page.is_planar, "it is old-style JPEG with a plane for each colour");
    let (width, height) = decoder.dimensions()?;
    let strips = Vec::from_iter(page.chunks.iter().map(|strip| &file[strip.clone()]));
    if strips.len() > 1 && strips.iter().all(|strip| strip.starts_with(&[0xff, SOI])) {
        let rows = decoder.chunk_dimensions().1.min(height);
        let mut image = RgbImage::new(width, height);
        for (top, strip) in (0..height).step_by(rows as usize).zip(strips) {
            let part = decode_file(strip, width, rows.min(height - top)..=rows)?;
            imageops::replace(&mut image, &part.into_rgb8(), 0, top.into());
        }
        return Ok(image.into());
    }
    let interchange = interchange(file, decoder)?;
    // Some scanners point the strips at the wrong place, so a whole JPEG file counts for more, as it does in libtiff.
    let is_whole = jpeg::has_scan_and_end(interchange) && (strips.len() == 1 || has_strips_in_it(interchange, &strips));
    let assembled = (!is_whole).then(|| assemble(file, interchange, &strips, page, decoder)).transpose()?;
    decode_file(assembled.as_deref().unwrap_or(interchange), width, height..=height)
}

/// Whether the strips are in `interchange` with their restart markers, and not just after an open-ended header.
fn has_strips_in_it(interchange: &[u8], strips: &[&[u8]]) -> bool {
    let restarts = interchange.windows(2).filter(|pair| matches!(pair, [0xff, 0xd0..=0xd7])).count();
    let has_interval = leading_segments(interchange).iter().any(|segment| segment.marker == DRI);
    has_interval && restarts + 1 >= strips.len()
}

/// Decodes the least of `heights` rows. A JPEG may be filled up to whole blocks, of at most 32 pixels a side.
fn decode_file(bytes: &[u8], width: u32, heights: RangeInclusive<u32>) -> Result<DynamicImage> {
    let (coded_width, coded_height) = jpeg::size(bytes)?;
    let covers =
        (width..width + 32).contains(&coded_width) && (*heights.start()..heights.end() + 32).contains(&coded_height);
    ensure!(covers, "its JPEG has another size, {coded_width} x {coded_height}");
    Ok(jpeg::decode(bytes)?.crop_imm(0, 0, width, *heights.start()))
}

/// The bytes at `JPEGInterchangeFormat`: none, unless a JPEG starts there. Their length is often missing or too large.
fn interchange<'a>(file: &'a [u8], decoder: &mut Decoder) -> Result<&'a [u8]> {
    let rest = number(decoder, INTERCHANGE_FORMAT)?.and_then(|start| file.get(start as usize..));
    let rest = rest.filter(|rest| rest.starts_with(&[0xff, SOI])).unwrap_or_default();
    let length = number(decoder, INTERCHANGE_FORMAT_LENGTH)?.filter(|&length| length > 0);
    Ok(length.and_then(|length| rest.get(..length as usize)).unwrap_or(rest))
}

/// A JPEG file of the header and the strips. It ends only if the last strip is known to be whole.
fn assemble(file: &[u8], interchange: &[u8], strips: &[&[u8]], page: &Page, decoder: &mut Decoder) -> Result<Vec<u8>> {
    let mut header: Vec<(u8, Vec<u8>)> = Vec::new();
    for Segment { marker, body, .. } in [interchange, strips[0]].into_iter().flat_map(leading_segments) {
        header.retain(|(earlier, _)| *earlier != marker || [DQT, DHT].contains(&marker));
        header.push((marker, body.to_vec()));
    }
    let [frame, scan] = frame_and_scan(page, decoder)?;
    if !header.iter().any(|(marker, _)| *marker == DQT) {
        header.extend(tables(file, decoder)?);
    }
    let mut take = |is_wanted: fn(u8) -> bool| {
        header.iter().position(|(marker, _)| is_wanted(*marker)).map(|at| header.remove(at))
    };
    let (frame_marker, mut frame) = take(jpeg::is_frame).unwrap_or((SOF0, frame));
    let scan = take(|marker| marker == SOS).unwrap_or((SOS, scan));
    let restarts = take(|marker| marker == DRI);

    // A frame's body is the precision, the height, the width, the number of components, and for each its id, its
    // sampling factors and its table. The height may be that of one strip.
    ensure!(frame.len() >= 9, DAMAGED);
    frame[1..3].copy_from_slice(&side(decoder.dimensions()?.1)?);
    let factors = if frame[5] == 1 { [1, 1] } else { [frame[7] >> 4, frame[7] & 15] };
    let [block_width, block_height] = factors.map(|factor| 8 * u64::from(factor.max(1)));
    let (width, rows) = decoder.chunk_dimensions();
    let blocks_in_strip = u64::from(width).div_ceil(block_width) * u64::from(rows).div_ceil(block_height);
    let interval = if strips.len() > 1 { blocks_in_strip } else { number(decoder, RESTART_INTERVAL)?.unwrap_or(0) };
    let interval = u16::try_from(interval).context("its strips are too large for JPEG")?;
    header.extend([(frame_marker, frame), restarts.unwrap_or((DRI, interval.to_be_bytes().into())), scan]);

    let mut bytes = vec![0xff, SOI];
    for (marker, body) in header {
        bytes.extend([0xff, marker].into_iter().chain((body.len() as u16 + 2).to_be_bytes()).chain(body));
    }
    for (index, strip) in strips.iter().enumerate() {
        if index > 0 {
            bytes.extend([0xff, RST0 + ((index - 1) % 8) as u8]);
        }
        bytes.extend(coded_pixels(strip));
    }
    if page.chunks.iter().all(|strip| strip.end < file.len()) {
        bytes.extend([0xff, EOI]);
    }
    Ok(bytes)
}

/// The segments that `bytes` starts with, up to and with the header of the first scan.
fn leading_segments(bytes: &[u8]) -> Vec<Segment<'_>> {
    let mut leading = Vec::new();
    let mut end = if bytes.starts_with(&[0xff, SOI]) { 2 } else { 0 };
    for segment in jpeg::segments(bytes) {
        let is_adjacent = segment.end == end + 4 + segment.body.len();
        if !is_adjacent || leading.last().is_some_and(|last: &Segment| last.marker == SOS) {
            break;
        }
        end = segment.end;
        leading.push(segment);
    }
    leading
}

/// A strip without the header before it, and without a restart or end marker on either side.
fn coded_pixels(strip: &[u8]) -> &[u8] {
    let strip = &strip[leading_segments(strip).last().map_or(0, |segment| segment.end)..];
    let strip = if let [0xff, 0xd0..=0xd7, rest @ ..] = strip { rest } else { strip };
    if let [rest @ .., 0xff, 0xd0..=0xd7 | EOI] = strip { rest } else { strip }
}

fn side(pixels: u32) -> Result<[u8; 2]> {
    Ok(u16::try_from(pixels).context("it is too large for JPEG")?.to_be_bytes())
}

/// The bodies of the frame's and the scan's headers, from the tags. Each component has the tables of its own number.
fn frame_and_scan(page: &Page, decoder: &mut Decoder) -> Result<[Vec<u8>; 2]> {
    let (width, height) = decoder.dimensions()?;
    let components = number(decoder, Tag::SamplesPerPixel)?.unwrap_or(1).min(4) as u8;
    let last_table =
        |decoder: &mut Decoder, tag| numbers(decoder, tag).map(|tables| tables.len().clamp(1, 4) as u8 - 1);
    let last_quantization = last_table(decoder, QUANTIZATION_TABLES)?;
    let last_huffman = last_table(decoder, DC_TABLES)?;
    let [across, down] = page.subsampling.map(|factor| factor.min(4) as u8);
    let mut frame = [&[8][..], &side(height)?, &side(width)?, &[components]].concat();
    let mut scan = vec![components];
    for component in 0..components {
        let sampling = if component == 0 && components == 3 { across << 4 | down } else { 0x11 };
        frame.extend([component + 1, sampling, component.min(last_quantization)]);
        scan.extend([component + 1, 0x11 * component.min(last_huffman)]);
    }
    // All 64 coefficients, at full precision.
    scan.extend([0, 63, 0]);
    Ok([frame, scan])
}

/// The segments for the tables that the tags point to.
fn tables(file: &[u8], decoder: &mut Decoder) -> Result<Vec<(u8, Vec<u8>)>> {
    let mut segments = Vec::new();
    for (tag, marker, class) in [(QUANTIZATION_TABLES, DQT, 0), (DC_TABLES, DHT, 0), (AC_TABLES, DHT, 0x10)] {
        let offsets = numbers(decoder, tag)?;
        ensure!(!offsets.is_empty(), "it is old-style JPEG that is lossless, or lacks its tables");
        for (id, offset) in (0..4).zip(offsets) {
            let rest = file.get(offset as usize..).context(DAMAGED)?;
            // A Huffman table is the number of codes of each of 16 lengths, and then their values.
            let codes: usize = rest.iter().take(16).map(|&count| usize::from(count)).sum();
            let table = rest.get(..if marker == DQT { 64 } else { 16 + codes }).context(DAMAGED)?;
            segments.push((marker, [&[class | id], table].concat()));
        }
    }
    Ok(segments)
}
