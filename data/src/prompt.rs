//! An example as generation sees it: what the model is asked, and what it should say.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::conversation::{Message, Role, make_places};
use crate::spill_file::SpillFile;
use crate::texts::Texts;
use crate::tokenized::TokenizedExample;
use crate::{Dataset, Example, ImageFile, Processor, Sequence, layout};

/// An example's last turn. The answers before it are part of the prompt.
pub struct Question {
    pub prompt: Sequence,
    /// Without its stop token.
    pub answer: Vec<u32>,
}

impl Sequence {
    /// The first `length` tokens, with the next one as all there is to predict.
    pub fn prompt(mut self, length: usize) -> Self {
        self.ids.truncate(length);
        Self { supervised: vec![length], ..self }
    }
}

impl Dataset {
    /// One example that asks `prompt` of `images`, as training asks `data.prompt`. Its answer only holds the place.
    pub fn of_question(system: Option<&str>, prompt: &str, images: &[PathBuf], processor: &Processor) -> Result<Self> {
        let files = images.iter().map(|path| ImageFile::pages(path)).collect::<Result<Vec<_>>>()?;
        let mut messages = layout::question(system, prompt, files.len());
        let spill_file = SpillFile::new()?;
        make_places(&mut messages, &Vec::from_iter(files.iter().map(Vec::len))).context("the question")?;
        messages.push(Message::of_text(Role::Assistant, "?"));
        let texts = Texts::spill(&messages, &spill_file)?;
        let tokenized_sequences = TokenizedExample::spill(&processor.tokenize(messages)?, &spill_file)?;
        let example = Example { place: "the question".into(), images: files.concat(), tokenized_sequences, texts };
        Ok(Self { examples: vec![Arc::new(example)] })
    }
}

impl Processor {
    pub fn question(&self, example: &Example) -> Result<Question> {
        let sequence = self.sequences(example)?.pop().context("the example has no answer")?;
        let turn = sequence.supervised.chunk_by(|at, next| at + 1 == *next).last().unwrap_or_default();
        let start = sequence.ids.len() - turn.len();
        let answer = sequence.ids[start..sequence.ids.len() - 1].to_vec();
        Ok(Question { prompt: sequence.prompt(start), answer })
    }

    pub fn ends_answer(&self, id: u32) -> bool {
        self.stop_tokens.contains(&id)
    }

    pub fn text(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids)
    }
}
