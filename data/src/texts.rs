//! What an example asks and answers, as text and whatever the model.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::Dataset;
use crate::conversation::{Message, Part, Role};
use crate::layout::IMAGE_MARKER;
use crate::spill_file::{SpillFile, Spilled};

/// One example's.
pub(crate) struct Texts {
    /// Of all the text before the last message.
    pub(crate) question: blake3::Hash,
    /// Of all the text before the first answer.
    pub(crate) opening: blake3::Hash,
    /// Of the last answer.
    pub(crate) answer: blake3::Hash,
    spilled: Spilled,
}

/// How a model is asked about an image.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// As `data.prompt` would spell it: with `<image>` for each image, unless they all come first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
}

/// The text, with a marker for each image.
fn spelled(parts: &[Part]) -> String {
    parts.iter().map(|part| if let Part::Text { text } = part { text } else { IMAGE_MARKER }).collect()
}

/// None, where `data.prompt` could not give these parts.
fn as_prompt(parts: &[Part]) -> Option<String> {
    let has_marker = parts.iter().any(|part| matches!(part, Part::Text { text } if text.contains(IMAGE_MARKER)));
    let after_images = &parts[parts.iter().take_while(|part| **part == Part::Image).count()..];
    (!has_marker).then(|| spelled(if after_images.contains(&Part::Image) { parts } else { after_images }))
}

impl Texts {
    /// `messages` has an answer.
    pub(crate) fn spill(messages: &[Message], spill_file: &Arc<SpillFile>) -> Result<Self> {
        let last = messages.iter().rposition(Message::is_answer).unwrap_or(0);
        let system = messages.first().filter(|first| first.role == Role::System);
        let prompt = match &messages[usize::from(system.is_some())..last] {
            [question] => as_prompt(&question.content),
            _ => None,
        };
        let request = Request { prompt, system: system.map(|message| spelled(&message.content)) };
        let first = messages.iter().position(Message::is_answer).unwrap_or(0);
        let answer = spelled(&messages[last].content);
        Ok(Self {
            question: blake3::hash(&serde_json::to_vec(&messages[..last])?),
            opening: blake3::hash(&serde_json::to_vec(&messages[..first])?),
            answer: blake3::hash(answer.trim().as_bytes()),
            spilled: spill_file.put(&serde_json::to_vec(&(request, answer))?)?,
        })
    }

    /// With the last answer.
    pub(crate) fn read(&self) -> Result<(Request, String)> {
        Ok(serde_json::from_slice(&self.spilled.read()?)?)
    }
}

impl Dataset {
    /// The prompt and the system message, each where all examples have the same.
    pub fn shared_request(&self) -> Result<Request> {
        let mut requests = self.examples.iter().map(|example| example.texts.read().map(|(request, _)| request));
        let first = requests.next().transpose()?.unwrap_or_default();
        requests.try_fold(first, |shared, request| {
            let Request { prompt, system } = request?;
            Ok(Request {
                prompt: prompt.filter(|text| Some(text) == shared.prompt.as_ref()),
                system: system.filter(|text| Some(text) == shared.system.as_ref()),
            })
        })
    }
}
