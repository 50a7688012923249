//! Has a loaded model answer examples, several at a time.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{Batch, Example, Question, random};
use vlft_models::Pass;
use vlft_ops::Tape;

use super::sampling;
use crate::config::GenerateSettings;
use crate::score::Prediction;
use crate::step::Runner;

/// An answer in the making.
struct Reply<'a> {
    example: &'a Example,
    question: Question,
    tokens: Vec<u32>,
    most_tokens: usize,
    /// Its draws follow from the seed and the question, whichever batch it is in.
    key: u64,
    has_stopped: bool,
}

impl Reply<'_> {
    fn room(&self) -> usize {
        self.question.prompt.ids.len() + self.most_tokens
    }
}

impl Runner {
    /// Answers each example's last turn. `progress` is told the share that is done.
    pub(crate) fn answer(
        &mut self,
        examples: &[Arc<Example>],
        settings: &GenerateSettings,
        progress: impl Fn(f64),
    ) -> Result<Vec<Prediction>> {
        let mut predictions = Vec::new();
        while predictions.len() < examples.len() {
            let done = predictions.len();
            let mut replies = self.next_batch(&examples[done..], settings)?;
            let share = |finished: f64| progress((done as f64 + finished) / examples.len() as f64);
            self.complete(&mut replies, settings, share)?;
            for Reply { example, question, tokens, has_stopped, .. } in replies {
                predictions.push(Prediction {
                    place: example.place.clone(),
                    images: example.images.iter().map(|image| image.path.display().to_string()).collect(),
                    expected: self.processor.text(&question.answer)?,
                    generated: self.processor.text(&tokens)?,
                    tokens,
                    cut_off: !has_stopped,
                });
            }
        }
        Ok(predictions)
    }

    /// As many of the first examples as the plan has room for, and at least one.
    fn next_batch<'a>(&self, examples: &'a [Arc<Example>], settings: &GenerateSettings) -> Result<Vec<Reply<'a>>> {
        let (mut replies, mut room) = (Vec::new(), 0);
        for example in examples.iter().take(settings.batch_size) {
            let question = self.processor.question(example)?;
            let most_tokens = settings.new_tokens(question.answer.len());
            let key = example
                .images
                .iter()
                .flat_map(|image| image.digest.map(u32::from))
                .chain(question.prompt.ids.iter().copied())
                .fold(random::key(settings.seed, "sampling"), |key, part| random::hash(&[key, part.into()]));
            let reply = Reply { example, question, tokens: Vec::new(), most_tokens, key, has_stopped: false };
            room += reply.room();
            if room > self.generation_tokens && !replies.is_empty() {
                break;
            }
            replies.push(reply);
        }
        Ok(replies)
    }

    /// `progress` is told how many answers' worth of work is done. A prompt counts as half of one.
    fn complete(&mut self, replies: &mut [Reply], settings: &GenerateSettings, progress: impl Fn(f64)) -> Result<()> {
        self.features.expect(replies.iter().map(|reply| reply.example));
        let tape = Tape::inference(&self.engine);
        let mut generation = self.model.generation(&self.engine, replies.iter().map(Reply::room).sum());
        let (prompts, mut logits) = (replies.iter().map(|reply| reply.question.prompt.clone()), Vec::new());
        for batch in Batch::pack(prompts, self.execution.batch_tokens) {
            progress(logits.len() as f64 / 2.0);
            let features = self.features.of(&batch, &self.model, &Pass { tape: &tape, recomputed_layers: 0 }, true)?;
            let new_tokens = replies[logits.len()..].iter().map(|reply| reply.most_tokens);
            logits.extend(generation.read(&batch, features, new_tokens)?);
        }

        let mut open: Vec<_> = (0..replies.len()).collect();
        loop {
            let mut next = Vec::new();
            for (number, logits) in open.into_iter().zip(logits) {
                let reply = &mut replies[number];
                let id = sampling::choose(&logits, settings, random::hash(&[reply.key, reply.tokens.len() as u64]))?;
                reply.has_stopped = self.processor.ends_answer(id);
                if !reply.has_stopped {
                    reply.tokens.push(id);
                    next.extend((reply.tokens.len() < reply.most_tokens).then_some((number, id)));
                }
            }
            if next.is_empty() {
                return Ok(());
            }
            progress(replies.len() as f64 - next.len() as f64 / 2.0);
            (logits, open) = (generation.extend(&next)?, next.iter().map(|&(number, _)| number).collect());
        }
    }
}
