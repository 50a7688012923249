//! Messages and their parts, as TRL, OpenAI and ShareGPT spell them.

use std::borrow::Cow;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use crate::columns::{Columns, IMAGES, is_same_name};
use crate::conversation::{IMAGE_MARKER, Message, Part, Role, is_list_of_messages};
use crate::image::Source;
use crate::limits::MESSAGES;
use crate::value::{Value, excerpt};

const TEXT_TYPES: [&str; 3] = ["text", "input_text", "output_text"];
const IMAGE_TYPES: [&str; 3] = ["image", "image_url", "input_image"];
const IMAGE_KEYS: [&str; 5] = ["image", "path", "image_url", "url", "base64"];
/// The keys that a text part may have, as Anthropic and OpenAI write it. Those in `PART_LISTS` must be empty.
const PART_KEYS: [&str; 3] = ["type", "text", "cache_control"];
const PART_LISTS: [&str; 3] = ["annotations", "citations", "logprobs"];
const MESSAGE_KEYS: [&str; 6] = ["role", "from", "content", "value", "weight", "reasoning_content"];
/// With these keys, ms-swift, Axolotl and others leave an answer out of the loss, or scale it.
const LOSS_KEYS: [&str; 6] = ["loss", "loss_scale", "loss_mask", "step_loss_mask", "train", "training"];
const UNTRAINABLE_KEYS: [&str; 6] = ["tool_calls", "function_call", "video", "videos", "audio", "audios"];

/// Matches `<img>path</img>`, with which some data sets name an image inside the text.
static IMAGE_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"<img>([^<>\s](?:[^<>\n]*[^<>\s])?)</img>").expect("the pattern is valid"));
/// Matches text that is a list of messages, in JSON's double quotes or in Python's single ones.
static PRINTED_MESSAGES: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?s)^\s*\[\s*\{.*["'](?:role|from)["']\s*:\s*["'](?i:system|user|human|assistant|gpt|model)["']"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// A conversation as it is being read.
#[derive(Default)]
pub(super) struct Turns {
    pub(super) messages: Vec<Message>,
    /// The images that are named inside the messages, rather than in a column.
    pub(super) inline_images: Vec<Source>,
    /// The messages' unused keys, such as `messages.name`, with their values.
    pub(super) unused: Vec<(String, Value)>,
    /// The value of [`Message::is_context`] for the next messages.
    pub(super) is_context: bool,
    /// A user's message was a list of parts, which leaves no doubt about where the images go.
    has_parts: bool,
}

/// Parses a table's cell, if its text is a list of messages.
pub(super) fn messages_in_cell(cell: &Value, name: &str) -> Result<Option<Value>> {
    if !cell.as_text().is_some_and(|text| PRINTED_MESSAGES.is_match(text)) {
        return Ok(None);
    }
    Ok(Some(Value::List(items(cell, name)?.into_owned())).filter(is_list_of_messages))
}

/// The items of a list, which a table's cell may hold as JSON text.
pub(super) fn items<'a>(list: &'a Value, name: &str) -> Result<Cow<'a, [Value]>> {
    match list {
        Value::List(items) => return Ok(items.into()),
        Value::Text(json) => {
            let remedy =
                || format!("{name:?} is not a list in JSON; write it with `json.dumps`, not as Python prints it");
            if let Value::List(items) = Value::parse(json).with_context(remedy)? {
                return Ok(items.into());
            }
        }
        _ => {}
    }
    bail!("{name:?} must be a list")
}

impl Turns {
    pub(super) fn push_list(&mut self, list: &Value, name: &str) -> Result<()> {
        for (number, message) in (1..).zip(items(list, name)?.iter()) {
            self.push_message(message, name).with_context(|| format!("message {number}"))?;
        }
        Ok(())
    }

    fn push_message(&mut self, message: &Value, list: &str) -> Result<()> {
        let role = Role::of(message)?;
        for key in UNTRAINABLE_KEYS {
            ensure!(message.get(key).is_blank(), "vlft does not train on {key:?}");
        }
        let is_trained = role == Role::Assistant && !self.is_context;
        for key in LOSS_KEYS.into_iter().filter(|_| is_trained).chain(["weight"]) {
            let weight = message.get(key).to_string();
            let is_full_weight = matches!(weight.as_str(), "null" | "true") || weight.parse() == Ok(1.0);
            ensure!(is_full_weight, "every answer is trained on; remove {key:?}: {}", excerpt(weight));
        }
        let images_before = self.inline_images.len();
        match message.get("value") {
            // LLaVA's layout puts a marker on a line of its own, and its trainers drop that line break.
            Value::Text(text) if role == Role::User => {
                let text = text.replace("<image>\n", IMAGE_MARKER).replace("\n<image>", IMAGE_MARKER);
                self.push(role, &Value::Text(text))?;
            }
            _ => self.push(role, message.first_of(&["content", "value"]))?,
        }
        let mut images = Vec::new();
        for (key, value) in message.members().iter().filter(|(_, value)| !value.is_blank()) {
            if IMAGES.iter().any(|name| is_same_name(key, name)) {
                images.extend(Source::all_in(value).with_context(|| format!("{key:?}"))?);
            } else if !MESSAGE_KEYS.iter().chain(&LOSS_KEYS).any(|known| known == key) {
                self.unused.push((format!("{list}.{key}"), value.clone()));
            }
        }
        let Some(last) = self.messages.last_mut() else { return Ok(()) };
        last.reasoning_content = message.get("reasoning_content").as_text().map(str::to_owned);
        last.is_context = self.is_context;
        if !images.is_empty() {
            ensure!(self.inline_images.len() == images_before, "name its images either in its content or beside it");
            match last.images() {
                0 => drop(last.content.splice(..0, vec![Part::Image; images.len()])),
                places => ensure!(
                    places == images.len(),
                    "it has places for {places} images, but names {}; give each image one <image> or one image part",
                    images.len()
                ),
            }
            self.inline_images.extend(images);
        }
        Ok(())
    }

    pub(super) fn push(&mut self, role: Role, content: &Value) -> Result<()> {
        ensure!(self.messages.len() < MESSAGES, "there are more than the limit of {MESSAGES} messages; split them");
        let is_answer = role == Role::Assistant;
        let text = |text: String| vec![Part::Text { text }];
        let parts = match content {
            Value::Text(string) if role == Role::User => {
                for tag in IMAGE_TAG.captures_iter(string) {
                    self.inline_images.push(Source::new(&Value::Text(tag[1].to_owned()))?);
                }
                split_at_markers(&IMAGE_TAG.replace_all(string, IMAGE_MARKER))
            }
            Value::Text(string) | Value::Literal(string) => text(string.clone()),
            _ if is_answer && content.is_blank() => Vec::new(),
            Value::List(items) if !is_answer || are_parts(items) => {
                self.has_parts |= role == Role::User;
                let has_tag = |item: &Value| item.get("text").as_text().is_some_and(|text| IMAGE_TAG.is_match(text));
                ensure!(is_answer || !items.iter().any(has_tag), "a text part has an <img> tag; make it an image part");
                items.iter().map(|item| self.part(item)).collect::<Result<_>>()?
            }
            _ if is_bare_text(content) => vec![self.part(content)?],
            _ if is_answer => text(answer_text(content)?),
            _ => bail!("the content must be a string or a list of parts"),
        };
        self.messages.push(Message::new(role, parts));
        Ok(())
    }

    /// A list in an answer column is a JSON answer, even if its items have "type" and "text", as layout blocks do.
    pub(super) fn push_answer(&mut self, answer: &Value, name: &str) -> Result<()> {
        let pushed = match answer {
            _ if is_list_of_messages(answer) => return self.push_list(answer, name),
            Value::List(items) if items.len() > 1 || !items.iter().all(is_bare_text) => {
                answer_text(answer).and_then(|json| self.push(Role::Assistant, &Value::Text(json)))
            }
            _ => self.push(Role::Assistant, answer),
        };
        pushed.with_context(|| format!("{name:?}"))
    }

    fn part(&mut self, part: &Value) -> Result<Part> {
        let text = part.get("text");
        let image = part.first_of(&IMAGE_KEYS);
        let kind = match part.get("type").as_text() {
            Some(kind) => kind,
            None if *part.get("video") != Value::Null => "video",
            None if *text != Value::Null && *image == Value::Null => "text",
            None if *text == Value::Null && *image != Value::Null => "image",
            None => bail!("a part must have a \"type\", \"text\" or \"image\""),
        };
        if TEXT_TYPES.contains(&kind) {
            return match text {
                Value::Text(text) | Value::Literal(text) => Ok(Part::Text { text: text.clone() }),
                Value::Object(_) => Ok(Part::Text { text: text.to_string() }),
                _ => bail!("\"text\" must be a string"),
            };
        }
        ensure!(!kind.contains("video"), "vlft does not train on video; give some of its frames as images");
        ensure!(
            IMAGE_TYPES.contains(&kind),
            "a part's \"type\" is {:?}; it must be \"text\" or \"image\"",
            excerpt(kind)
        );
        if !image.is_blank() {
            self.inline_images.push(Source::new(image)?);
        }
        Ok(Part::Image)
    }

    /// ShareGPT and LLaMA-Factory keep the system message in a column.
    pub(super) fn open_with_system(&mut self, columns: &mut Columns) -> Result<()> {
        if columns.is_filled("system") && self.messages.iter().all(|message| message.role != Role::System) {
            self.push(Role::System, &columns.take("system")?).context("\"system\"")?;
            self.messages.rotate_right(1);
        }
        Ok(())
    }

    pub(super) fn has_image_part(&self) -> bool {
        self.messages.iter().any(|message| message.images() > 0)
    }

    /// As in TRL, a conversation of plain strings has its images at the start of the first question.
    pub(super) fn into_messages(mut self, image_count: usize) -> Vec<Message> {
        let is_plain = !self.has_parts && !self.has_image_part();
        if let Some(first) = self.messages.iter_mut().find(|message| message.role == Role::User).filter(|_| is_plain) {
            first.content.splice(..0, vec![Part::Image; image_count]);
        }
        self.messages
    }
}

/// Whether an assistant's content is a list of parts, rather than an answer that is a JSON array.
fn are_parts(items: &[Value]) -> bool {
    let is_typed = |item: &Value| {
        item.get("type").as_text().is_some_and(|kind| [TEXT_TYPES, IMAGE_TYPES].as_flattened().contains(&kind))
    };
    let has_parts = items.iter().any(is_typed) && !items.iter().any(|item| is_typed(item) && is_layout_block(item));
    has_parts || items.iter().all(|item| filled_keys(item) == ["text"])
}

/// An item of a page-layout answer has a "type" like a part's, but also keys that no part has, such as "bbox".
fn is_layout_block(item: &Value) -> bool {
    let is_part_key = |key: &str| PART_KEYS.contains(&key) || (PART_LISTS.contains(&key) && item.get(key).is_blank());
    let is_plainly_part = item.get("type").as_text() == Some("output_text") || !item.first_of(&IMAGE_KEYS).is_blank();
    !is_plainly_part && !filled_keys(item).into_iter().all(is_part_key)
}

/// Whether the value is exactly `{"type": "text", "text": …}`, which is a text part rather than a JSON answer.
fn is_bare_text(value: &Value) -> bool {
    matches!(filled_keys(value)[..], ["type", "text"] | ["text", "type"]) && value.get("type").as_text() == Some("text")
}

fn filled_keys(value: &Value) -> Vec<&str> {
    value.members().iter().filter(|(_, value)| *value != Value::Null).map(|(key, _)| key.as_str()).collect()
}

/// An answer that is an object, a list or a number, as the text to train on.
fn answer_text(answer: &Value) -> Result<String> {
    ensure!(!answer.holds(&|value| matches!(value, Value::Bytes(_))), "the answer holds bytes; it must be text");
    let has_only_strings = matches!(answer, Value::List(items) if items.iter().all(|item| item.as_text().is_some()));
    ensure!(!has_only_strings, "a list of strings may be one answer or several; write the answer as a string");
    Ok(answer.to_string())
}

pub(super) fn split_at_markers(content: &str) -> Vec<Part> {
    let parts = content.split(IMAGE_MARKER).flat_map(|text| [Part::Image, Part::Text { text: text.to_owned() }]);
    parts.skip(1).filter(|part| content.is_empty() || *part != Part::Text { text: String::new() }).collect()
}
