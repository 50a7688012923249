//! Has a loaded model answer examples, several at a time.

mod sampling;

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use vlft_data::{Batch, Example, Question, random};
use vlft_models::{Capacity, Pass};
use vlft_ops::Tape;

use crate::config::GenerateSettings;
use crate::distributed::Seat;
use crate::run::score::Prediction;
use crate::runtime::Runner;
use sampling::{Sampler, Token};

/// An answer in the making.
struct Reply {
    question: Question,
    tokens: Vec<u32>,
    /// Of each of the tokens.
    logprobs: Vec<f32>,
    most_tokens: usize,
    /// Its draws follow from the seed and the question, whichever batch it is in.
    sampler: Sampler,
    has_stopped: bool,
}

fn capacity(replies: &[Reply]) -> Capacity {
    let tokens = replies.iter().map(|reply| reply.question.prompt.ids.len() + reply.most_tokens).sum();
    Capacity { tokens, sequences: replies.len() }
}

impl Runner {
    /// Answers each example's last turn, together with the other ranks. `progress` is told the share that is done.
    pub(crate) fn answer(
        &mut self,
        examples: &[Arc<Example>],
        settings: &GenerateSettings,
        progress: impl Fn(f64),
    ) -> Result<Vec<Prediction>> {
        let Seat { lane, lanes, stages, .. } = self.seat();
        let own: Vec<_> = examples.iter().skip(lane).step_by(lanes).cloned().collect();
        let own = self.answer_in_lane(&own, settings, progress)?;
        let by_lane: Vec<_> = self.team.gather(own)?.into_iter().step_by(stages).collect();
        // The names are this machine's.
        let named = |(number, example): (usize, &Arc<Example>)| Prediction {
            place: example.place.clone(),
            images: example.images.iter().map(|image| image.path.display().to_string()).collect(),
            ..by_lane[number % lanes][number / lanes].clone()
        };
        Ok(examples.iter().enumerate().map(named).collect())
    }

    /// They do not say yet which examples they are of.
    fn answer_in_lane(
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
            self.complete(&mut replies, share)?;
            for Reply { question, tokens, logprobs, has_stopped, .. } in replies {
                predictions.push(Prediction {
                    expected: self.processor.text(&question.answer)?,
                    generated: self.processor.text(&tokens)?,
                    tokens,
                    logprobs,
                    cut_off: !has_stopped,
                    ..Prediction::default()
                });
            }
        }
        Ok(predictions)
    }

    /// As many of the first examples as the plan has room for, and at least one.
    fn next_batch(&self, examples: &[Arc<Example>], settings: &GenerateSettings) -> Result<Vec<Reply>> {
        let mut replies = Vec::new();
        for example in examples.iter().take(settings.batch_size) {
            let question = self.processor.question(example)?;
            let most_tokens = settings.new_tokens(question.answer.len());
            let key = example
                .images
                .iter()
                .flat_map(|image| image.digest.map(u32::from))
                .chain(question.prompt.ids.iter().copied())
                .fold(random::key(settings.seed, "sampling"), |key, part| random::hash(&[key, part.into()]));
            let sampler = Sampler::new(settings, key);
            replies.push(Reply {
                question,
                tokens: Vec::new(),
                logprobs: Vec::new(),
                most_tokens,
                sampler,
                has_stopped: false,
            });
            let (size, mut ranks) = (capacity(&replies), self.budgets.iter());
            if replies.len() > 1
                && ranks.any(|own| self.model.generation_bytes(&own.stage, size) > own.generation_bytes)
            {
                replies.pop();
                break;
            }
        }
        Ok(replies)
    }

    /// `progress` is told how many answers' worth of work is done. A prompt counts as half of one.
    fn complete(&mut self, replies: &mut [Reply], progress: impl Fn(f64)) -> Result<()> {
        let (seat, stage) = (self.seat(), self.stage().clone());
        let Self { engine, model, relay, processor, features, .. } = self;
        let prompts = replies.iter().map(|reply| reply.question.prompt.clone());
        let batches = Batch::pack(prompts, self.execution.batch_tokens);
        features.expect(batches.iter().filter(|_| seat.is_first()));
        let pass = Pass { tape: &Tape::inference(engine), recomputed_layers: 0 };
        let mut generation = model.generation(engine, &stage, capacity(replies));
        let (mut read, mut logits) = (0, Vec::new());
        for batch in &batches {
            progress(read as f64 / 2.0);
            let embed = || model.embed(engine, batch, features.of(batch, model, &pass, true)?);
            let (flow, _) = relay.enter(batch.tiles(), embed)?;
            let flow = generation.read(batch, flow, replies[read..].iter().map(|reply| reply.most_tokens))?;
            relay.leave(flow, |flow| generation.logits(flow).map(|own| logits.extend(own)))?;
            read += batch.sequences.len();
        }

        let mut open: Vec<_> = (0..replies.len()).collect();
        loop {
            let growing = replies.iter_mut().enumerate().filter(|(number, _)| open.contains(number));
            let rows: Vec<_> = growing.zip(logits.drain(..)).collect();
            let chosen = rows.into_par_iter().map(|((_, reply), logits)| reply.sampler.sample(logits));
            let tokens = relay.hear_last(chosen.collect::<Result<Vec<_>>>()?)?;
            let mut next = Vec::new();
            for (number, Token { id, logprob }) in open.into_iter().zip(tokens) {
                let reply = &mut replies[number];
                reply.has_stopped = processor.ends_answer(id);
                if !reply.has_stopped {
                    reply.tokens.push(id);
                    reply.logprobs.push(logprob);
                    next.extend((reply.tokens.len() < reply.most_tokens).then_some((number, id)));
                }
            }
            if next.is_empty() {
                return Ok(());
            }
            progress(replies.len() as f64 - next.len() as f64 / 2.0);
            let (flow, _) = relay.enter(0, || generation.embed(&next))?;
            let flow = generation.extend(&next, flow)?;
            relay.leave(flow, |flow| generation.logits(flow).map(|own| logits = own))?;
            open = next.iter().map(|&(number, _)| number).collect();
        }
    }
}
