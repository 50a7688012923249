//! What stands for an image, or names one, inside a user's text.

use std::sync::{LazyLock, OnceLock};

use anyhow::Result;
use percent_encoding::percent_decode_str;
use regex::Regex;

use super::piece::{Marker, MarkerKind, Piece, Which};
use crate::conversation::IMAGE_MARKER;
use crate::image::Source;

/// The tags between which data sets write an image's path.
const PATH_TAGS: [[&str; 2]; 3] =
    [["<img>", "</img>"], ["<image>", "</image>"], ["<|vision_start|>", "<|vision_end|>"]];

/// Other trainers' and models' markers. Where one contains another, the longer comes first.
const PLACES: [&str; 23] = [
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|vision_start|><image><|vision_end|>",
    "<|vision_start|><|vision_end|>",
    "<|vision_bos|><|IMAGE|><|vision_eos|>",
    "<|begin_of_image|><|image|><|end_of_image|>",
    "<|media_start|>image<|media_content|><|media_pad|><|media_end|>",
    "<|image_start|><|image|><|image_end|>",
    "<im_start><image><im_end>",
    "<fake_token_around_image><image><fake_token_around_image>",
    "<|img|><|imgpad|><|endofimg|>",
    "<Img><ImageHere></Img>",
    "(<image>./</image>)",
    "<image>./</image>",
    "<image></image>",
    "<img><image></img>",
    "<img><IMG_CONTEXT></img>",
    "<img></img>",
    "<image/>",
    "<start_of_image>",
    "<IMG_CONTEXT>",
    "<__media__>",
    "<|img|>",
    "[IMG]",
];
/// Matches `<|image|>`, `<image_2>`, `<ImageHere>` and the like, and `<image>` itself.
const SPELLINGS: &str = r"<\|?(?i-u:image(?:[ _-]?\d{1,3}|_pad|_placeholder|_token|_soft_token|here)?)\|?>";
/// A token that a template writes inside a marker. Alone, it is more likely quoted than meant.
pub(super) const PAD_TOKEN: &str = "<|image_pad|>";

/// Markdown's code, in which a marker or a link is quoted and not meant.
const CODE: &str = r"(?s:```.*?```)|`[^`\n]*`";
const MARKDOWN_IMAGE: &str = r#"!\[[^\]\n]*\]\((?:[^()\n]|\([^()\n]*\))+\)"#;
const HTML_IMAGE: &str = r"<(?i-u:img)[ \t\n][^<>]*>";

static MARKDOWN_TARGET: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"\]\( *<?(.+?)>?(?: +"[^"]*"| +'[^']*')? *\)$"#).expect("the pattern is valid"));
static HTML_TARGET: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"[ \t\n](?i-u:src) *= *(?:"([^"]+)"|'([^']+)'|([^ \t\n"'>]*[^ \t\n"'>/]))"#)
        .expect("the pattern is valid")
});

/// Finds the markers above, and the one that the model's own template writes.
#[derive(Default)]
pub(crate) struct Markers {
    own: Option<String>,
    /// Built on first use: most data sets never need it.
    pattern: OnceLock<Regex>,
}

impl Markers {
    pub(crate) fn new(own: Option<String>) -> Self {
        Self { own: own.filter(|own| own != IMAGE_MARKER), pattern: OnceLock::new() }
    }

    fn pattern(&self) -> &Regex {
        self.pattern.get_or_init(|| {
            let places = self.own.as_deref().into_iter().chain(PLACES).map(regex::escape);
            let paths = PATH_TAGS.map(|[open, close]| format!("{}[^<>]+{}", regex::escape(open), regex::escape(close)));
            let others = [SPELLINGS, MARKDOWN_IMAGE, HTML_IMAGE, CODE].map(str::to_owned);
            Regex::new(&Vec::from_iter(places.chain(paths).chain(others)).join("|")).expect("the pattern is valid")
        })
    }

    /// Splits a message that is one string, in which `<image>` is always a place.
    pub(super) fn split_string(&self, text: &str) -> Result<Vec<Piece>> {
        let pieces = split_prompt(text);
        if !pieces.iter().filter_map(Piece::text).any(may_have_marker) {
            return Ok(pieces);
        }
        let pieces = self.split_part(text)?.into_iter().flat_map(|piece| match piece {
            Piece::Text(text) => split_prompt(&text),
            Piece::Marker(Marker { text, kind: MarkerKind::Place(_) }) if text.contains(IMAGE_MARKER) => {
                vec![Piece::Image(Which::Next)]
            }
            piece => vec![piece],
        });
        Ok(pieces.collect())
    }

    /// Splits a text part, in which `<image>` is a marker like any other.
    pub(super) fn split_part(&self, text: &str) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut start = 0;
        for found in may_have_marker(text).then(|| self.pattern().find_iter(text)).into_iter().flatten() {
            if is_spoken_of(found.as_str(), &text[found.end()..]) {
                continue;
            }
            let Some(piece) = piece_of(found.as_str())? else { continue };
            pieces.extend((start < found.start()).then(|| Piece::Text(text[start..found.start()].to_owned())));
            pieces.push(piece);
            start = found.end();
        }
        pieces.extend((start < text.len() || text.is_empty()).then(|| Piece::Text(text[start..].to_owned())));
        Ok(pieces)
    }
}

fn may_have_marker(text: &str) -> bool {
    text.contains('<') || text.contains('[')
}

/// A prompt for OCR may ask for a description "inside the <img></img> tag".
fn is_spoken_of(found: &str, after: &str) -> bool {
    let after = after.trim_start_matches(['"', '\'']).strip_prefix(' ').unwrap_or_default();
    let word = after.split(|letter: char| !letter.is_alphabetic()).next().unwrap_or_default();
    let inside = found.strip_prefix("<img>").and_then(|rest| rest.strip_suffix("</img>"));
    ["tag", "tags", "element", "elements"].contains(&word)
        && inside.is_some_and(|inside| !inside.contains('<') && !Source::names_image(inside.trim()))
}

/// What a match of [`Markers::pattern`] is, or `None` if it is only text.
fn piece_of(found: &str) -> Result<Option<Piece>> {
    let marker = |kind| Piece::Marker(Marker { text: found.to_owned(), kind });
    if found.starts_with('`') {
        return Ok(None);
    }
    if found.starts_with("![") || found.get(..5).is_some_and(|tag| tag.trim_end().eq_ignore_ascii_case("<img")) {
        return Ok(link_target(found).map(|target| marker(MarkerKind::Link(target))));
    }
    let inside = PATH_TAGS.iter().find_map(|[open, close]| found.strip_prefix(open)?.strip_suffix(close));
    if let Some(path) = inside.filter(|path| !path.contains('<') && !PLACES.contains(&found)) {
        // "Use <img> and </img>" names no image.
        let is_path = Source::names_image(path.trim()) || (path.trim() == path && !path.contains('\n'));
        return is_path.then(|| Ok(Piece::Image(Which::Named(Source::parse(path.trim())?)))).transpose();
    }
    let number = found.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().ok();
    Ok(Some(marker(match number {
        Some(number) if found.contains('|') => MarkerKind::Place(Which::Numbered(number)),
        Some(number) => MarkerKind::Reference(Which::Numbered(number)),
        None if found == PAD_TOKEN => MarkerKind::Reference(Which::Next),
        None => MarkerKind::Place(Which::Next),
    })))
}

fn link_target(link: &str) -> Option<String> {
    let pattern = if link.starts_with('!') { &MARKDOWN_TARGET } else { &HTML_TARGET };
    let target = pattern.captures(link)?.iter().skip(1).flatten().next()?.as_str();
    // A relative URL has `%20` for a space. One with a scheme is decoded later.
    Some(match target.contains(':') {
        true => target.replace("&amp;", "&"),
        false => percent_decode_str(target).decode_utf8_lossy().into_owned(),
    })
}

/// Splits a text in the syntax of `data.prompt`, where only `<image>` has a meaning.
pub(super) fn split_prompt(prompt: &str) -> Vec<Piece> {
    let pieces = prompt.split(IMAGE_MARKER).flat_map(|text| [Piece::Image(Which::Next), Piece::Text(text.to_owned())]);
    pieces.skip(1).filter(|piece| prompt.is_empty() || piece.text() != Some("")).collect()
}

/// The words of a text, outside Markdown's code, that could each name an image.
pub(super) fn mentions(text: &str) -> impl Iterator<Item = &str> {
    let words =
        text.split('`').step_by(2).flat_map(|prose| prose.split(|c: char| c.is_whitespace() || "\"'<>=".contains(c)));
    words
        .map(|word| word.trim_start_matches(['(', '[']).trim_end_matches(['.', ',', ';', ':', '?', '!', ')', ']']))
        .filter(|word| word.contains(['.', '/']) && Source::names_image(word))
}
