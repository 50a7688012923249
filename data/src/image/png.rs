//! What Pillow reads of a PNG and the `image` crate does not: a file without its last chunk, and late metadata.

use std::borrow::Cow;
use std::io::Cursor;

use image::metadata::Orientation;

use super::orientation;

const SIGNATURE_BYTES: usize = 8;
const END_CHUNK: &[u8] = b"\0\0\0\0IEND\xae\x42\x60\x82";

/// The type of each whole chunk up to the last, and the offset at which it ends.
fn chunks(bytes: &[u8]) -> impl Iterator<Item = ([u8; 4], usize)> {
    // A chunk is its length, four letters, its data and a checksum.
    let at = |start: usize| {
        let (length, rest) = bytes.get(start..)?.split_first_chunk()?;
        let kind: [u8; 4] = *rest.first_chunk()?;
        let end = start + 12 + u32::from_be_bytes(*length) as usize;
        (end <= bytes.len() && kind.iter().all(u8::is_ascii_alphabetic)).then_some((kind, end))
    };
    std::iter::successors(at(SIGNATURE_BYTES), move |&(kind, end)| at(end).filter(|_| kind != *b"IEND"))
}

/// Ends the file after its last whole chunk, if it has no end. The decoder fails if pixels are missing.
pub(super) fn with_end(bytes: &[u8]) -> Cow<'_, [u8]> {
    match chunks(bytes).last() {
        Some((kind, end)) if kind != *b"IEND" => [&bytes[..end], END_CHUNK].concat().into(),
        _ => bytes.into(),
    }
}

/// EXIF and XMP may also follow the pixels, and either may be in any kind of text chunk.
pub(super) fn orientation(bytes: &[u8]) -> Option<Orientation> {
    chunks(bytes).find(|(kind, _)| matches!(kind, b"eXIf" | b"tEXt" | b"zTXt" | b"iTXt"))?;
    let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info().ok()?;
    // A fault after the pixels leaves what was read before it.
    reader.finish().ok();
    let info = reader.info();
    let text = |keyword: &str| {
        let plain = info.uncompressed_latin1_text.iter().find(|chunk| chunk.keyword == keyword);
        let compressed = info.compressed_latin1_text.iter().find(|chunk| chunk.keyword == keyword).cloned();
        let unicode = info.utf8_text.iter().find(|chunk| chunk.keyword == keyword).cloned();
        // Unlike `get_text` alone, `decompress_text` has a limit.
        let compressed = compressed.and_then(|mut chunk| chunk.decompress_text().and_then(|()| chunk.get_text()).ok());
        let unicode = unicode.and_then(|mut chunk| chunk.decompress_text().and_then(|()| chunk.get_text()).ok());
        unicode.or(compressed).or(plain.map(|chunk| chunk.text.clone()))
    };
    let exif = info.exif_metadata.as_deref().map(Vec::from);
    let exif = exif.or_else(|| from_raw_profile(&text("Raw profile type exif")?));
    orientation::of(exif, text("XML:com.adobe.xmp").map(String::into_bytes))
}

/// ImageMagick's form: an empty line, the name, the length, and then hexadecimal digits.
fn from_raw_profile(text: &str) -> Option<Vec<u8>> {
    let digits = String::from_iter(text.lines().skip(3));
    (0..digits.len() / 2).map(|at| u8::from_str_radix(digits.get(2 * at..2 * at + 2)?, 16).ok()).collect()
}
