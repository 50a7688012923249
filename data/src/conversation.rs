//! A conversation, in the form that chat templates take.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::image::Source;
use crate::limits::{MIB, PAGES, TEXT_BYTES};
use crate::value::{Value, excerpt};

/// Stands for an image in a user's message that is one string.
pub const IMAGE_MARKER: &str = "<image>";

pub(crate) struct Conversation {
    pub(crate) messages: Vec<Message>,
    /// In the order of the image parts.
    pub(crate) images: Vec<Source>,
    /// The name of the record's layout.
    pub(crate) layout: &'static str,
    /// The record has no answer by name, so that its other columns were taken for the answer's fields.
    pub(crate) has_inferred_fields: bool,
    /// What the user's text seems to name as an image, and is not among `images`.
    pub(crate) mentioned_images: Vec<Source>,
    /// An image marker that places no image, and so reaches the model as text.
    pub(crate) stray_marker: Option<String>,
    /// The record has no image, although its columns suggest that it should.
    pub(crate) may_lack_image: bool,
    /// `vlft predict` has marked the answer as unfinished.
    pub(crate) is_cut_off: bool,
    /// The record's keys that were not used.
    pub(crate) ignored_keys: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Serialize)]
pub(crate) struct Message {
    pub(crate) role: Role,
    pub(crate) content: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reasoning_content: Option<String>,
    /// The message is in the prompt of a prompt-completion record, so it is not trained on, whatever its role.
    #[serde(skip)]
    pub(crate) is_context: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
}

#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(crate) enum Part {
    Text { text: String },
    Image,
}

impl Role {
    /// Reads the role of a record's message, by any of its usual names.
    pub(crate) fn of(message: &Value) -> Result<Self> {
        let role = message.first_of(&["role", "from"]);
        match role.as_text().unwrap_or_default().trim().to_lowercase().as_str() {
            "system" | "developer" => Ok(Self::System),
            "user" | "human" => Ok(Self::User),
            "assistant" | "gpt" | "chatgpt" | "model" => Ok(Self::Assistant),
            "tool" | "function" | "function_call" | "observation" => {
                bail!("vlft does not train on tools; the role is {role}")
            }
            _ => bail!("\"role\" is {}; it must be \"system\", \"user\" or \"assistant\"", excerpt(role)),
        }
    }
}

pub(crate) fn is_list_of_messages(value: &Value) -> bool {
    let is_message = |item: &Value| {
        [["role", "content"], ["from", "value"]].iter().any(|keys| keys.iter().all(|key| *item.get(key) != Value::Null))
    };
    !value.items().is_empty() && value.items().iter().all(|item| is_message(item) && Role::of(item).is_ok())
}

impl Part {
    pub(crate) fn text(&self) -> Option<&str> {
        if let Self::Text { text } = self { Some(text) } else { None }
    }
}

impl Message {
    /// Neighbouring texts are joined, so that no special token can be spelled across two of them.
    pub(crate) fn new(role: Role, parts: impl IntoIterator<Item = Part>) -> Self {
        let mut content = Vec::new();
        for part in parts {
            match (content.last_mut(), part) {
                (Some(Part::Text { text }), Part::Text { text: more }) => text.push_str(&more),
                (_, part) => content.push(part),
            }
        }
        Self { role, content, reasoning_content: None, is_context: false }
    }

    pub(crate) fn of_text(role: Role, text: &str) -> Self {
        Self::new(role, [Part::Text { text: text.to_owned() }])
    }

    /// Stands for an answer that is to be generated. With it, a question is tokenized like any example.
    pub(crate) fn placeholder() -> Self {
        Self::of_text(Role::Assistant, "?")
    }

    pub(crate) fn images(&self) -> usize {
        self.content.iter().filter(|part| **part == Part::Image).count()
    }

    pub(crate) fn is_answer(&self) -> bool {
        self.role == Role::Assistant && !self.is_context
    }

    pub(crate) fn text_bytes(&self) -> usize {
        self.texts().map(str::len).sum()
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        self.content.iter().filter_map(Part::text).chain(self.reasoning_content.as_deref())
    }

    pub(crate) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let texts = self.content.iter_mut().filter_map(|part| match part {
            Part::Text { text } => Some(text),
            Part::Image => None,
        });
        texts.chain(&mut self.reasoning_content)
    }

    /// The text before a `<think>…</think>` block, if there is any.
    pub(crate) fn text_before_reasoning(&self) -> Option<&str> {
        let (before, rest) = self.content.first()?.text()?.split_once("<think>")?;
        (rest.contains("</think>") && !before.trim().is_empty()).then_some(before.trim_start())
    }

    /// Moves a leading `<think>…</think>` block to `reasoning_content`, for a template that knows no such tags.
    pub(crate) fn separate_reasoning(&mut self) {
        if let (Some(Part::Text { text }), None) = (self.content.first_mut(), &self.reasoning_content)
            && let Some((reasoning, answer)) =
                text.trim_start().strip_prefix("<think>").and_then(|rest| rest.split_once("</think>"))
        {
            self.reasoning_content = Some(reasoning.trim().to_owned()).filter(|reasoning| !reasoning.is_empty());
            *text = answer.trim_start().to_owned();
        }
    }

    fn is_blank(&self) -> bool {
        self.content.iter().all(|part| matches!(part, Part::Text { text } if text.trim().is_empty()))
    }
}

/// `image_count` is the number of image files.
pub(crate) fn check(messages: &[Message], image_count: usize) -> Result<()> {
    for (number, message) in (1..).zip(messages) {
        let has_stray_image = message.role != Role::User && message.images() > 0;
        ensure!(!has_stray_image, "message {number} has an image; only the user's messages can");
        if message.role == Role::Assistant {
            ensure!(number > 1, "the assistant speaks first; put the user's message before the answer");
            ensure!(!message.is_blank(), "the answer in message {number} is empty; write it, or remove the record");
        }
    }
    let has_answer = messages.iter().any(Message::is_answer);
    ensure!(has_answer, "there is no assistant message to learn from; add the answer, or remove the record");
    let is_short = messages.iter().map(Message::text_bytes).sum::<usize>() <= TEXT_BYTES;
    ensure!(is_short, "the text is longer than the limit of {} MiB; split the record", TEXT_BYTES / MIB);
    ensure!(image_count <= PAGES, "the record has more than the limit of {PAGES} images; split it");
    Ok(())
}

/// Repeats each file's image part for each of its pages, unless the messages already have a part for each page.
pub(crate) fn expand_pages(messages: &mut [Message], page_counts: &[usize]) -> Result<()> {
    let places: usize = messages.iter().map(Message::images).sum();
    let files = page_counts.len();
    let pages = page_counts.iter().sum::<usize>();
    if places == pages {
        return Ok(());
    }
    let with_pages = if pages > files { format!(", with {pages} pages") } else { String::new() };
    ensure!(
        places == files,
        "the messages have places for {places} images, but the record names {files}{with_pages}; give each image \
             one <image> or one image part"
    );
    let mut pages = page_counts.iter().copied();
    for message in messages {
        let repeated = message.content.drain(..).flat_map(|part| {
            let count = if part == Part::Image { pages.next().unwrap_or(1) } else { 1 };
            std::iter::repeat_n(part, count)
        });
        message.content = repeated.collect();
    }
    Ok(())
}
