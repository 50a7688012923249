//! A message's list of parts, as TRL, OpenAI, Anthropic and Google spell them.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::piece::{Piece, Which};
use crate::image::Source;
use crate::value::{Value, excerpt};

const TEXT_TYPES: [&str; 3] = ["text", "input_text", "output_text"];
const IMAGE_TYPES: [&str; 3] = ["image", "image_url", "input_image"];
/// A PDF, in a user's message.
const FILE_TYPES: [&str; 3] = ["document", "file", "input_file"];
const IMAGE_KEYS: [&str; 5] = ["image", "path", "image_url", "url", "base64"];
/// These too hold an image, but a block of a page-layout answer may have them for other purposes.
const MORE_IMAGE_KEYS: [&str; 9] =
    ["source", "inline_data", "inlineData", "file_data", "fileData", "file", "image_path", "bytes", "data"];
/// The keys that a text part may have, as Anthropic and OpenAI write it. Those in `PART_LISTS` must be empty.
const PART_KEYS: [&str; 3] = ["type", "text", "cache_control"];
const PART_LISTS: [&str; 3] = ["annotations", "citations", "logprobs"];

/// Matches text that is a part or a list of them, in JSON's double quotes or in Python's single ones.
static PRINTED_PARTS: LazyLock<Regex> = LazyLock::new(|| {
    let typed = r#"["']type["']\s*:\s*["'](?:(?:input_|output_)?text|(?:input_)?image|image_url)["']"#;
    Regex::new(&format!(r#"(?-u){typed}|\{{\s*["'](?:image|text)["']\s*:"#)).expect("the pattern is valid")
});

/// A text part's text is not split at its markers yet. The keys that have no effect go to `unused`.
pub(super) fn read(part: &Value, unused: &mut Vec<(String, Value)>) -> Result<Piece> {
    let text = part.get("text");
    let image_key = IMAGE_KEYS.iter().chain(&MORE_IMAGE_KEYS).copied().find(|key| *part.get(key) != Value::Null);
    let kind = match (part.get("type").as_text(), text, image_key) {
        (Some(kind), ..) => kind,
        _ if *part.get("video") != Value::Null => "video",
        (None, Value::Null, Some(_)) => "image",
        (None, text, None) if *text != Value::Null => "text",
        _ => bail!("a part must have a \"type\", \"text\" or \"image\""),
    };
    let mut keep_unused = |used: &[&str]| {
        let others = part.members().iter().filter(|(key, value)| {
            !["type", "cache_control", "index"].iter().chain(used).any(|known| known == key) && !value.is_blank()
        });
        unused.extend(others.map(|(key, value)| (format!("content.{key}"), value.clone())));
    };
    if TEXT_TYPES.contains(&kind) {
        keep_unused(&["text"]);
        return match text {
            Value::Text(text) | Value::Literal(text) => Ok(Piece::Text(text.clone())),
            Value::Object(_) => Ok(Piece::Text(text.to_string())),
            _ => bail!("\"text\" must be a string"),
        };
    }
    ensure!(!kind.contains("video"), "vlft does not train on video; give some of its frames as images");
    ensure!(!kind.contains("audio"), "vlft does not train on audio; give its transcript as text");
    let is_image = IMAGE_TYPES.contains(&kind) || FILE_TYPES.contains(&kind);
    ensure!(is_image, "a part's \"type\" is {:?}; it must be \"text\" or \"image\"", excerpt(kind));
    keep_unused(&[image_key.unwrap_or_default(), "mime_type", "media_type", "filename"]);
    let image = image_key.map_or(&Value::Null, |key| part.get(key));
    let detail = image.get("detail");
    unused.extend((!detail.is_blank()).then(|| ("content.detail".to_owned(), detail.clone())));
    Ok(Piece::Image(match part.get("index") {
        _ if !image.is_blank() => Which::Named(Source::new(image)?),
        Value::Null => Which::Next,
        index => {
            let number = index.to_string().trim_matches('"').trim_end_matches(".0").parse().ok();
            Which::Numbered(number.with_context(|| format!("\"index\" is {}; it must count images", excerpt(index)))?)
        }
    }))
}

/// The parts that a message's string holds as JSON text, as tables store them. `None` if it is any other text.
pub(super) fn printed(content: &Value) -> Result<Option<Vec<Value>>> {
    let text = content.as_text().unwrap_or_default().trim();
    let inside = text.strip_prefix('[').map_or(text, str::trim_start);
    if !inside.starts_with('{') || !text.ends_with([']', '}']) || !PRINTED_PARTS.is_match(text) {
        return Ok(None);
    }
    let is_python = inside[1..].trim_start().starts_with('\'');
    ensure!(!is_python, "the content is not JSON; write it with `json.dumps`, not as Python prints it");
    let items = match content.nested_json() {
        Some(Value::List(items)) => items,
        part => Vec::from_iter(part.filter(is_typed)),
    };
    let is_untyped_part = |item: &Value| matches!(filled_keys(item)[..], ["text" | "image"]);
    let has_image = items.iter().any(|item| !item.get("image").is_blank());
    let is_typed_list = items.iter().any(is_typed) && !items.iter().any(is_layout_block);
    Ok((is_typed_list || (has_image && items.iter().all(is_untyped_part))).then_some(items))
}

fn is_typed(item: &Value) -> bool {
    item.get("type").as_text().is_some_and(|kind| [TEXT_TYPES, IMAGE_TYPES].as_flattened().contains(&kind))
}

/// Whether an assistant's content is a list of parts, rather than an answer that is a JSON array.
pub(super) fn are_parts(items: &[Value]) -> bool {
    let has_parts = items.iter().any(is_typed) && !items.iter().any(is_layout_block);
    has_parts || items.iter().all(|item| filled_keys(item) == ["text"])
}

/// An item of a page-layout answer has a "type" like a part's, but also keys that no part has, such as "bbox".
fn is_layout_block(item: &Value) -> bool {
    let is_part_key = |key: &str| {
        PART_KEYS.contains(&key)
            || (PART_LISTS.contains(&key) && item.get(key).is_blank())
            || (["index", "source"].contains(&key) && item.get("type").as_text() == Some("image"))
    };
    let is_plainly_part = item.get("type").as_text() == Some("output_text") || !item.first_of(&IMAGE_KEYS).is_blank();
    is_typed(item) && !is_plainly_part && !filled_keys(item).into_iter().all(is_part_key)
}

/// Whether the value is exactly `{"type": "text", "text": …}`, which is a text part rather than a JSON answer.
pub(super) fn is_bare_text(value: &Value) -> bool {
    matches!(filled_keys(value)[..], ["type", "text"] | ["text", "type"]) && value.get("type").as_text() == Some("text")
}

fn filled_keys(value: &Value) -> Vec<&str> {
    value.members().iter().filter(|(_, value)| *value != Value::Null).map(|(key, _)| key.as_str()).collect()
}
