//! Held-out images beside their answers, with the differences marked.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::imageops;
use serde::Serialize;
use similar::{Algorithm, DiffTag};
use vlft_data::ImageFile;

use crate::run::score::Prediction;

/// A thumbnail's greatest width and height: a scan stays readable when it is enlarged.
const THUMBNAIL: [f64; 2] = [640.0, 1280.0];

/// A text as spans, each with whether it differs from the other text.
type Marked = Vec<(String, bool)>;

#[derive(Serialize)]
pub(super) struct Sample {
    place: String,
    /// A JPEG in base 64.
    image: Option<String>,
    expected: Marked,
    generated: Marked,
    /// The first scored answer, usually from before training. None if only one validation was scored.
    before: Option<String>,
    cut_off: bool,
}

impl Sample {
    pub(super) fn new(now: &Prediction, before: Option<&Prediction>, image: Option<String>) -> Self {
        let [expected, generated] = marked(now.texts());
        let before = before.map(|before| before.texts()[1].to_owned());
        let place = super::file_name(&now.place).to_owned();
        Self { place, image, expected, generated, before, cut_off: now.cut_off }
    }
}

pub(super) fn thumbnail(image: &ImageFile) -> Result<String> {
    let pixels = image.decode()?;
    let mut jpeg = Vec::new();
    let size = [pixels.width(), pixels.height()].map(f64::from);
    let scale = (THUMBNAIL[0] / size[0]).min(THUMBNAIL[1] / size[1]).min(1.0);
    let [width, height] = size.map(|side| ((side * scale) as u32).max(1));
    JpegEncoder::new_with_quality(&mut jpeg, 70).encode_image(&imageops::thumbnail(&pixels, width, height))?;
    Ok(BASE64_STANDARD.encode(jpeg))
}

/// Compares word by word: matching single letters would scatter the marks.
fn marked(texts: [&str; 2]) -> [Marked; 2] {
    let words = texts.map(|text| {
        let characters: Vec<_> = text.chars().collect();
        let words = characters.chunk_by(|a, b| a.is_alphanumeric() && b.is_alphanumeric());
        words.map(String::from_iter).collect::<Vec<_>>()
    });
    let changes = similar::capture_diff_slices(Algorithm::Myers, &words[0], &words[1]);
    [0, 1].map(|side| {
        let spans = changes.iter().map(|change| {
            let (tag, old, new) = change.as_tag_tuple();
            (words[side][if side == 0 { old } else { new }].concat(), tag != DiffTag::Equal)
        });
        spans.filter(|(text, _)| !text.is_empty()).collect()
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_words_that_differ_are_marked() {
        let spelled = super::marked(["total: 12.40 €", "total: 12.46 € net"]).map(|spans| {
            String::from_iter(spans.into_iter().map(|(text, differs)| if differs { format!("[{text}]") } else { text }))
        });
        assert_eq!(spelled, ["total: 12.[40] €", "total: 12.[46] €[ net]"]);
    }
}
