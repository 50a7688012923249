//! A question that is to be answered: from image files, from a record, or from a chat.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::conversation::{self, IMAGE_MARKER, Message, Part, Role};
use crate::image::Source;
use crate::limits::MESSAGES;
use crate::spill_file::SpillFile;
use crate::{Example, ImageFile, Processor, Request, layout};

pub struct Document {
    /// Its answer is a placeholder.
    pub example: Example,
    /// The first page of each image file.
    pub files: Vec<ImageFile>,
    /// Those before the answer.
    messages: Vec<Message>,
}

/// A message from a client. Nothing in its text has a special meaning, and its images are bytes.
pub struct ChatMessage {
    pub role: Role,
    pub content: Vec<ChatPart>,
}

pub enum ChatPart {
    Text(String),
    Image(Vec<u8>),
}

impl ChatPart {
    pub fn of_data_url(url: &str) -> Result<Self> {
        let is_data = url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
        match is_data.then(|| Source::parse(url)).transpose()? {
            Some(Source::Bytes(bytes)) => Ok(Self::Image(bytes)),
            _ => bail!("vlft reads no file and fetches no URL for a client; send the image as a data: URL"),
        }
    }
}

impl Document {
    /// `messages` end with a placeholder, and `files` has the pages of each of their image files.
    pub(crate) fn new(
        place: &str,
        mut messages: Vec<Message>,
        files: &[Vec<ImageFile>],
        spill_file: &Arc<SpillFile>,
        processor: &Processor,
    ) -> Result<Self> {
        conversation::check(&messages, files.len())?;
        let example = processor.example(place, messages.clone(), files, spill_file)?;
        messages.pop();
        Ok(Self { example, files: files.iter().flat_map(|pages| pages.first().cloned()).collect(), messages })
    }

    /// Asks about all of `images` at once, as training asks `data.prompt`.
    pub fn of_images(place: &str, images: &[PathBuf], request: &Request, processor: &Processor) -> Result<Self> {
        let prompt = request.prompt.as_ref().context("there is no question to ask; set data.prompt")?;
        let open = |path: &PathBuf| ImageFile::trimmed(ImageFile::pages(path)?, processor.trims_margins);
        let files = images.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut messages = layout::question(request.system.as_deref(), prompt, files.len());
        messages.push(Message::placeholder());
        Self::new(place, messages, &files, &SpillFile::new()?, processor).with_context(|| place.to_owned())
    }

    /// A chat is completed with the `trained` system message. Images that come without text, or with the trained
    /// prompt, are placed as in training, on whichever side of the text the client has put them.
    pub fn of_chat(chat: Vec<ChatMessage>, trained: &Request, processor: &Processor) -> Result<Self> {
        ensure!(chat.len() < MESSAGES, "there are more than the limit of {MESSAGES} messages");
        ensure!(chat.last().is_some_and(|last| last.role == Role::User), "the last message must be the user's");
        let mut images = Vec::new();
        let mut messages = Vec::new();
        for ChatMessage { role, content } in chat {
            let parts = content.into_iter().map(|part| match part {
                ChatPart::Text(text) => Part::Text { text },
                ChatPart::Image(bytes) => {
                    images.push(bytes);
                    Part::Image
                }
            });
            let message = Message::new(role, parts);
            messages.push(if role == Role::User { as_in_training(message, trained)? } else { message });
        }
        if let Some(system) = trained.system.as_ref().filter(|_| messages[0].role != Role::System) {
            messages.insert(0, Message::of_text(Role::System, system));
        }
        messages.push(Message::placeholder());
        conversation::check(&messages, images.len())?;
        let spill_file = SpillFile::new()?;
        let open = |(bytes, number)| {
            ImageFile::trimmed(
                ImageFile::spill(&format!("image {number}"), bytes, &spill_file)?,
                processor.trims_margins,
            )
        };
        let files = images.into_iter().zip(1..).map(open).collect::<Result<Vec<_>>>()?;
        Self::new("the request", messages, &files, &spill_file, processor)
    }

    /// What a record's `prompt` must be to ask this question: a string or a list of messages. `None` if `data_prompt`
    /// asks it.
    pub fn prompt_beyond(&self, data_prompt: Option<&str>) -> Result<Option<serde_json::Value>> {
        let asks = |prompt: &&str| layout::question(None, prompt, self.files.len()) == self.messages;
        if data_prompt.filter(asks).is_some() && !self.files.is_empty() {
            return Ok(None);
        }
        Ok(Some(match self.example.request()?.prompt.as_deref().filter(asks) {
            Some(prompt) => prompt.into(),
            None => serde_json::to_value(&self.messages)?,
        }))
    }
}

fn as_in_training(message: Message, trained: &Request) -> Result<Message> {
    let text = String::from_iter(message.texts());
    let is_blank = text.trim().is_empty();
    ensure!(!is_blank || message.images() > 0, "a user's message is empty");
    match &trained.prompt {
        Some(prompt)
            if message.images() > 0 && (is_blank || text.trim() == prompt.replace(IMAGE_MARKER, "").trim()) =>
        {
            Ok(layout::question(None, prompt, message.images()).remove(0))
        }
        None if is_blank => bail!("the training examples did not share a prompt, so send one with the image"),
        _ => Ok(message),
    }
}
