//! Which way up an image is, as Pillow's `exif_transpose` decides it: by EXIF, or else by XMP.

use std::sync::LazyLock;

use image::metadata::Orientation;
use regex::bytes::Regex;

pub(super) fn of(exif: Option<Vec<u8>>, xmp: Option<Vec<u8>>) -> Option<Orientation> {
    // Only a JPEG should have this prefix, but programs copy it into other formats.
    let in_exif = |exif: Vec<u8>| Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif));
    exif.and_then(in_exif).or_else(|| in_xmp(&xmp?))
}

pub(super) fn in_xmp(xmp: &[u8]) -> Option<Orientation> {
    static PROPERTY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"tiff:Orientation(?:="|>)([0-9])"#).expect("the pattern is valid"));
    Orientation::from_exif(PROPERTY.captures(xmp)?[1][0] - b'0')
}
