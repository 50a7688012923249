//! A conversation, in the form that chat templates take.

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::image::Source;
use crate::limits::{MIB, PAGES, TEXT_BYTES};

pub(crate) struct Conversation {
    pub(crate) messages: Vec<Message>,
    /// In the order of the image parts.
    pub(crate) images: Vec<Source>,
    /// It has no image, which may be a slip.
    pub(crate) may_lack_image: bool,
    /// The record's keys that nothing here came from.
    pub(crate) ignored_keys: Vec<String>,
}

#[derive(Clone, Serialize)]
pub(crate) struct Message {
    pub(crate) role: Role,
    pub(crate) content: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reasoning_content: Option<String>,
    /// Part of a prompt that comes with a completion: not trained on, whoever speaks.
    #[serde(skip)]
    pub(crate) is_context: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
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

    pub(crate) fn images(&self) -> usize {
        self.content.iter().filter(|part| **part == Part::Image).count()
    }

    pub(crate) fn is_answer(&self) -> bool {
        self.role == Role::Assistant && !self.is_context
    }

    pub(crate) fn text_bytes(&self) -> usize {
        let texts = self.content.iter().map(|part| if let Part::Text { text } = part { text.len() } else { 0 });
        texts.chain(self.reasoning_content.as_ref().map(String::len)).sum()
    }

    pub(crate) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let texts = self.content.iter_mut().filter_map(|part| match part {
            Part::Text { text } => Some(text),
            Part::Image => None,
        });
        texts.chain(&mut self.reasoning_content)
    }

    /// What a `<think>…</think>` that is not at the start follows.
    pub(crate) fn text_before_reasoning(&self) -> Option<&str> {
        let Some(Part::Text { text }) = self.content.first() else { return None };
        let (before, rest) = text.split_once("<think>")?;
        (rest.contains("</think>") && !before.trim().is_empty()).then_some(before.trim_start())
    }

    fn is_blank(&self) -> bool {
        self.content.iter().all(|part| matches!(part, Part::Text { text } if text.trim().is_empty()))
    }
}

impl Conversation {
    pub(crate) fn check(&self) -> Result<()> {
        for (number, message) in (1..).zip(&self.messages) {
            let has_stray_image = message.role != Role::User && message.images() > 0;
            ensure!(!has_stray_image, "message {number} has an image; only the user's messages can");
            if message.role == Role::Assistant {
                ensure!(number > 1, "the assistant speaks first; put the user's message before the answer");
                ensure!(!message.is_blank(), "the answer in message {number} is empty; write it, or remove the record");
            }
        }
        let has_answer = self.messages.iter().any(Message::is_answer);
        ensure!(has_answer, "there is no assistant message to learn from; add the answer, or remove the record");
        let is_short = self.messages.iter().map(Message::text_bytes).sum::<usize>() <= TEXT_BYTES;
        ensure!(is_short, "the text is longer than the limit of {} MiB; split the record", TEXT_BYTES / MIB);
        ensure!(self.images.len() <= PAGES, "the record has more than the limit of {PAGES} images; split it");
        Ok(())
    }
}

/// Gives each page an image part. The record may have had one for each file, or for each page already.
pub(crate) fn make_places(messages: &mut [Message], pages_of_files: &[usize]) -> Result<()> {
    let places: usize = messages.iter().map(Message::images).sum();
    let files = pages_of_files.len();
    let pages = pages_of_files.iter().sum::<usize>();
    if places == pages {
        return Ok(());
    }
    let with_pages = if pages > files { format!(", with {pages} pages") } else { String::new() };
    ensure!(
        places == files,
        "the messages have places for {places} images, but the record names {files}{with_pages}; give each image \
             one <image> or one image part"
    );
    let mut pages = pages_of_files.iter().copied();
    for message in messages {
        let repeated = message.content.drain(..).flat_map(|part| {
            let count = if part == Part::Image { pages.next().unwrap_or(1) } else { 1 };
            std::iter::repeat_n(part, count)
        });
        message.content = repeated.collect();
    }
    Ok(())
}
