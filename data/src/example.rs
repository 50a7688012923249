//! A checked and tokenized record. Only digests stay in memory: tokens and text go to the spill file.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::conversation::{IMAGE_MARKER, Message, Part, Role, expand_pages};
use crate::spill_file::{SpillFile, Spilled};
use crate::{ImageFile, Request, grounding};

pub struct Example {
    /// `file:line`
    pub place: String,
    pub images: Vec<ImageFile>,
    pub(crate) tokens: Tokens,
    pub(crate) texts: Texts,
}

impl Example {
    /// `files` has the pages of each of the messages' image files. `tokenize` gets an image part for each page.
    pub(crate) fn new(
        place: &str,
        mut messages: Vec<Message>,
        files: &[Vec<ImageFile>],
        spill_file: &Arc<SpillFile>,
        tokenize: impl FnOnce(Vec<Message>) -> Result<Vec<TokenizedSequence>>,
    ) -> Result<Self> {
        let texts = Texts::spill(&messages, spill_file)?;
        expand_pages(&mut messages, &Vec::from_iter(files.iter().map(Vec::len)))?;
        let tokens = Tokens::spill(&tokenize(messages)?, spill_file)?;
        let mut images = files.concat();
        if texts.may_have_coordinates {
            images.iter_mut().for_each(|image| image.crop = None);
        }
        Ok(Self { place: place.to_owned(), images, tokens, texts })
    }

    /// The prompt and the system message, where the example has only one question.
    pub fn request(&self) -> Result<Request> {
        Ok(self.texts.read()?.0)
    }

    /// The last answer, as the record has it.
    pub fn answer(&self) -> Result<String> {
        Ok(self.texts.read()?.1)
    }

    /// Whether a question or an answer may give a place in an image.
    pub fn may_have_coordinates(&self) -> bool {
        self.texts.may_have_coordinates && !self.images.is_empty()
    }
}

/// A sequence in which each image is still one token, which makes it independent of the image size.
pub(crate) struct TokenizedSequence {
    pub(crate) ids: Vec<u32>,
    /// The positions in `ids` that are trained on.
    pub(crate) answers: Vec<Range<usize>>,
}

/// An example's tokenized sequences.
pub(crate) struct Tokens {
    spilled: Spilled,
    pub(crate) digest: blake3::Hash,
}

impl Tokens {
    /// Each sequence is stored as `u32`s: its token count, its answer count, the ids, and each answer's start and end.
    pub(crate) fn spill(sequences: &[TokenizedSequence], spill_file: &Arc<SpillFile>) -> Result<Self> {
        let mut words = Vec::new();
        for TokenizedSequence { ids, answers } in sequences {
            words.extend([ids.len() as u32, answers.len() as u32].iter().chain(ids));
            words.extend(answers.iter().flat_map(|answer| [answer.start as u32, answer.end as u32]));
        }
        let bytes = bytemuck::cast_slice::<u32, u8>(&words);
        Ok(Self { spilled: spill_file.put(bytes)?, digest: blake3::hash(bytes) })
    }

    pub(crate) fn read(&self) -> Result<Vec<TokenizedSequence>> {
        let mut words = bytemuck::pod_collect_to_vec::<u8, u32>(&self.spilled.read()?).into_iter();
        let mut sequences = Vec::new();
        while let Some((token_count, answer_count)) = words.next().zip(words.next()) {
            let ids = words.by_ref().take(token_count as usize).collect();
            let answers = (0..answer_count).filter_map(|_| Some(words.next()? as usize..words.next()? as usize));
            sequences.push(TokenizedSequence { ids, answers: answers.collect() });
        }
        Ok(sequences)
    }
}

/// What an example asks and answers. Unlike its tokens, these are the same for every model.
pub(crate) struct Texts {
    /// The hash of the messages before the last answer.
    pub(crate) question: blake3::Hash,
    /// The hash of the messages before the first answer.
    pub(crate) opening: blake3::Hash,
    /// The hash of the last answer.
    pub(crate) answer: blake3::Hash,
    /// The largest coordinate of the boxes and points in the answers, if they have any.
    pub(crate) largest_coordinate: Option<u16>,
    may_have_coordinates: bool,
    spilled: Spilled,
}

impl Texts {
    /// `messages` must have an answer.
    pub(crate) fn spill(messages: &[Message], spill_file: &Arc<SpillFile>) -> Result<Self> {
        let first_answer = messages.iter().position(Message::is_answer).unwrap_or(0);
        let last_answer = messages.iter().rposition(Message::is_answer).unwrap_or(0);
        let system = messages.first().filter(|first| first.role == Role::System);
        let prompt = match &messages[usize::from(system.is_some())..last_answer] {
            [question] => as_prompt(&question.content),
            _ => None,
        };
        let request = Request { prompt, system: system.map(|message| with_markers(&message.content)) };
        let answer = with_markers(&messages[last_answer].content);
        let answers = messages.iter().filter(|message| message.is_answer());
        Ok(Self {
            question: blake3::hash(&serde_json::to_vec(&messages[..last_answer])?),
            opening: blake3::hash(&serde_json::to_vec(&messages[..first_answer])?),
            answer: blake3::hash(answer.trim().as_bytes()),
            largest_coordinate: answers.flat_map(Message::texts).filter_map(grounding::largest_coordinate).max(),
            may_have_coordinates: messages.iter().flat_map(Message::texts).any(grounding::may_have_coordinates),
            spilled: spill_file.put(&serde_json::to_vec(&(request, answer))?)?,
        })
    }

    /// Returns the request and the last answer.
    pub(crate) fn read(&self) -> Result<(Request, String)> {
        Ok(serde_json::from_slice(&self.spilled.read()?)?)
    }
}

/// Joins the parts into one string, with `<image>` for each image.
fn with_markers(parts: &[Part]) -> String {
    parts.iter().map(|part| part.text().unwrap_or(IMAGE_MARKER)).collect()
}

/// The value of `data.prompt` that gives these parts. There is none if their text has a literal `<image>`.
fn as_prompt(parts: &[Part]) -> Option<String> {
    let has_marker = parts.iter().filter_map(Part::text).any(|text| text.contains(IMAGE_MARKER));
    let after_images = &parts[parts.iter().take_while(|part| **part == Part::Image).count()..];
    (!has_marker).then(|| with_markers(if after_images.contains(&Part::Image) { parts } else { after_images }))
}
