//! Messages and their parts, as TRL, OpenAI and ShareGPT spell them.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use super::Columns;
use crate::conversation::{Message, Part, Role};
use crate::image::Source;
use crate::limits::MESSAGES;
use crate::value::{Value, excerpt};

/// Stands for an image in a user's message that is one string.
const IMAGE_MARKER: &str = "<image>";
const TEXT_TYPES: [&str; 3] = ["text", "input_text", "output_text"];
const IMAGE_TYPES: [&str; 3] = ["image", "image_url", "input_image"];
const IMAGE_KEYS: [&str; 5] = ["image", "path", "image_url", "url", "base64"];

/// A conversation as it is being read.
#[derive(Default)]
pub(super) struct Turns {
    pub(super) messages: Vec<Message>,
    /// Those that the messages name themselves.
    pub(super) inline_images: Vec<Source>,
    /// A user's message was a list of parts, which leaves no doubt about where the images go.
    has_parts: bool,
}

pub(super) fn is_list_of_messages(value: &Value) -> bool {
    let is_message = |item: &Value| {
        [["role", "content"], ["from", "value"]].iter().any(|keys| keys.iter().all(|key| *item.get(key) != Value::Null))
    };
    let Value::List(items) = value else { return false };
    !items.is_empty() && items.iter().all(|item| is_message(item) && role(item).is_ok())
}

/// A table's cell holds a list as JSON text.
pub(super) fn items<'a>(list: &'a Value, name: &str) -> Result<Cow<'a, [Value]>> {
    match list {
        Value::List(items) => return Ok(items.into()),
        Value::Text(json) => {
            if let Value::List(items) = Value::parse(json).with_context(|| format!("{name:?} is not a list in JSON"))? {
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
            self.push_message(message).with_context(|| format!("message {number}"))?;
        }
        Ok(())
    }

    fn push_message(&mut self, message: &Value) -> Result<()> {
        let role = role(message)?;
        for key in ["tool_calls", "function_call"] {
            ensure!(message.get(key).is_blank(), "vlft does not train on {key:?}");
        }
        let weight = message.get("weight");
        let is_whole = *weight == Value::Null || weight.to_string().parse() == Ok(1.0);
        ensure!(is_whole, "every answer is trained on; remove \"weight\": {}", excerpt(weight));
        match message.get("value") {
            // LLaVA's layout puts a marker on a line of its own, and qwen-vl-finetune drops that line break.
            Value::Text(text) if role == Role::User => {
                let text = text.replace("<image>\n", IMAGE_MARKER).replace("\n<image>", IMAGE_MARKER);
                self.push(role, &Value::Text(text))?;
            }
            _ => self.push(role, message.first_of(&["content", "value"]))?,
        }
        if let Some(last) = self.messages.last_mut() {
            last.reasoning_content = message.get("reasoning_content").as_text().map(str::to_owned);
        }
        Ok(())
    }

    pub(super) fn push(&mut self, role: Role, content: &Value) -> Result<()> {
        ensure!(self.messages.len() < MESSAGES, "there are more than the limit of {MESSAGES} messages; split them");
        let is_answer = role == Role::Assistant;
        let text = |text: String| vec![Part::Text { text }];
        let parts = match content {
            Value::Text(own) if role == Role::User => split_at_markers(own),
            Value::Text(own) | Value::Literal(own) => text(own.clone()),
            _ if is_answer && content.is_blank() => Vec::new(),
            Value::List(items) if !is_answer || are_parts(items) => {
                self.has_parts |= role == Role::User;
                items.iter().map(|item| self.part(item)).collect::<Result<_>>()?
            }
            _ if is_bare_text(content) => vec![self.part(content)?],
            _ if is_answer => text(spelled(content)?),
            _ => bail!("the content must be a string or a list of parts"),
        };
        self.messages.push(Message::new(role, parts));
        Ok(())
    }

    /// A column's list is an answer in JSON, even if its items have a "type" and a "text", as a page's blocks do.
    pub(super) fn push_answer(&mut self, answer: &Value, name: &str) -> Result<()> {
        let pushed = match answer {
            _ if is_list_of_messages(answer) => return self.push_list(answer, name),
            Value::List(items) if items.len() > 1 || !items.iter().all(is_bare_text) => {
                spelled(answer).and_then(|json| self.push(Role::Assistant, &Value::Text(json)))
            }
            _ => self.push(Role::Assistant, answer),
        };
        pushed.with_context(|| format!("{name:?}"))
    }

    fn part(&mut self, part: &Value) -> Result<Part> {
        let (text, image) = (part.get("text"), part.first_of(&IMAGE_KEYS));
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

    /// As in TRL, a conversation of plain strings has its images at the start of the first question.
    pub(super) fn placing(mut self, images: usize) -> Vec<Message> {
        let is_plain = !self.has_parts && self.messages.iter().all(|message| message.images() == 0);
        if let Some(first) = self.messages.iter_mut().find(|message| message.role == Role::User).filter(|_| is_plain) {
            first.content.splice(..0, vec![Part::Image; images]);
        }
        self.messages
    }
}

fn role(message: &Value) -> Result<Role> {
    let role = message.first_of(&["role", "from"]);
    match role.as_text().unwrap_or_default().trim().to_lowercase().as_str() {
        "system" | "developer" => Ok(Role::System),
        "user" | "human" => Ok(Role::User),
        "assistant" | "gpt" | "chatgpt" | "model" => Ok(Role::Assistant),
        "tool" | "function" | "function_call" | "observation" => {
            bail!("vlft does not train on tools; the role is {role}")
        }
        _ => bail!("\"role\" is {}; it must be \"system\", \"user\" or \"assistant\"", excerpt(role)),
    }
}

/// Tells an assistant's parts from an answer that is a JSON array.
fn are_parts(items: &[Value]) -> bool {
    let is_typed = |item: &Value| {
        item.get("type").as_text().is_some_and(|kind| [TEXT_TYPES, IMAGE_TYPES].as_flattened().contains(&kind))
    };
    items.iter().any(is_typed) || items.iter().all(|item| filled_keys(item) == ["text"])
}

/// A text part and nothing more, which no answer in JSON is likely to be.
fn is_bare_text(value: &Value) -> bool {
    matches!(filled_keys(value)[..], ["type", "text"] | ["text", "type"]) && value.get("type").as_text() == Some("text")
}

fn filled_keys(value: &Value) -> Vec<&str> {
    let Value::Object(members) = value else { return Vec::new() };
    members.iter().filter(|(_, value)| *value != Value::Null).map(|(key, _)| key.as_str()).collect()
}

/// An answer that is an object, a list or a number, as the text to train on.
fn spelled(answer: &Value) -> Result<String> {
    ensure!(!answer.holds(&|value| matches!(value, Value::Bytes(_))), "the answer holds bytes; it must be text");
    let has_only_strings = matches!(answer, Value::List(items) if items.iter().all(|item| item.as_text().is_some()));
    ensure!(!has_only_strings, "a list of strings may be one answer or several; write the answer as a string");
    Ok(answer.to_string())
}

fn split_at_markers(content: &str) -> Vec<Part> {
    let parts = content.split(IMAGE_MARKER).flat_map(|text| [Part::Image, Part::Text { text: text.to_owned() }]);
    parts.skip(1).filter(|part| content.is_empty() || *part != Part::Text { text: String::new() }).collect()
}
