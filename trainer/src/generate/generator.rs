//! Continuous batching: a request may come at any time, and takes the first slot of the KV cache that is free.
//!
//! In a pipeline every stage has its own generator. All get the same requests and tokens, and so make the same choices.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use vlft_data::{MicroBatch, Processor, Sequence};
use vlft_models::{Capacity, Generation, Model, NextToken, Pass};
use vlft_ops::{Engine, Tape};

use super::sampling::{Token, TokenSampler};
use crate::distributed::PipelineComm;
use crate::inputs::features::{Features, images_ahead};
use crate::runtime::Runner;

pub(super) struct Request {
    pub(super) prompt: Sequence,
    pub(super) max_new_tokens: usize,
    pub(super) sampler: TokenSampler,
}

/// Requests are numbered from 0, as they are submitted.
pub(super) type RequestId = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FinishReason {
    /// The event's token is a stop token, which is not part of the answer.
    Stop,
    Length,
}

pub(super) struct TokenEvent {
    pub(super) request: RequestId,
    pub(super) token: Token,
    pub(super) finish: Option<FinishReason>,
}

struct Running {
    id: RequestId,
    /// The request's cache slot, and the token to decode next, which is 0 until the prefill has given one.
    next: NextToken,
    tokens_left: usize,
    sampler: TokenSampler,
}

pub(super) struct Generator<'a> {
    engine: &'a Engine,
    model: &'a Model,
    processor: &'a Processor,
    pipeline: &'a PipelineComm,
    /// Only the first stage of a pipeline prepares images.
    is_first_stage: bool,
    features: &'a mut Features,
    /// Prompts are packed up to this many tokens.
    batch_tokens: usize,
    generation: Generation<'a>,
    waiting: VecDeque<(RequestId, Request)>,
    running: Vec<Running>,
    submitted: usize,
}

impl<'a> Generator<'a> {
    pub(super) fn new(runner: &'a mut Runner, capacity: Capacity) -> Self {
        Self {
            generation: runner.model.generation(&runner.engine, &runner.ranks[runner.group.rank()].stage, capacity),
            is_first_stage: runner.dims().is_first(),
            engine: &runner.engine,
            model: &runner.model,
            processor: &runner.processor,
            pipeline: &runner.pipeline,
            features: &mut runner.features,
            batch_tokens: runner.execution.batch_tokens,
            waiting: VecDeque::new(),
            running: Vec::new(),
            submitted: 0,
        }
    }

    pub(super) fn submit(&mut self, request: Request) -> RequestId {
        self.waiting.push_back((self.submitted, request));
        self.submitted += 1;
        self.submitted - 1
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Gives each running request its next token, and starts the waiting requests that fit in the KV cache.
    /// `on_prefill` is called after each prefill batch, with its number of prompts.
    pub(super) fn step(&mut self, on_prefill: impl FnMut(usize)) -> Result<Vec<TokenEvent>> {
        let mut logits = self.decode()?;
        logits.extend(self.prefill(on_prefill)?);
        ensure!(self.waiting.is_empty() || !self.running.is_empty(), "a request is larger than the whole KV cache");

        // Only the last stage has logits.
        let chosen = self.running.par_iter_mut().zip(logits).map(|(running, logits)| running.sampler.sample(logits));
        let tokens = self.pipeline.broadcast_from_last(chosen.collect::<Result<Vec<_>>>()?)?;
        let mut events = Vec::new();
        for (mut running, token) in std::mem::take(&mut self.running).into_iter().zip(tokens) {
            running.next.id = token.id;
            running.tokens_left -= 1;
            let stop = self.processor.stop_tokens.contains(&token.id).then_some(FinishReason::Stop);
            let finish = stop.or((running.tokens_left == 0).then_some(FinishReason::Length));
            events.push(TokenEvent { request: running.id, token, finish });
            match finish {
                Some(_) => self.generation.release(running.next.slot),
                None => self.running.push(running),
            }
        }
        Ok(events)
    }

    fn decode(&mut self) -> Result<Vec<Vec<f32>>> {
        if self.running.is_empty() {
            return Ok(Vec::new());
        }
        let tokens: Vec<_> = self.running.iter().map(|running| running.next).collect();
        let (states, _) = self.pipeline.enter(|| self.generation.embed(&tokens))?;
        let states = self.generation.decode(&tokens, states)?;
        let mut logits = Vec::new();
        self.pipeline.leave(states, |states| self.generation.logits(states).map(|rows| logits = rows))?;
        Ok(logits)
    }

    /// Starts waiting requests in their order, as long as there is room.
    fn prefill(&mut self, mut on_prefill: impl FnMut(usize)) -> Result<Vec<Vec<f32>>> {
        let mut prompts = Vec::new();
        let mut slots = Vec::new();
        while let Some((_, request)) = self.waiting.front()
            && let Some(slot) = self.generation.reserve(&request.prompt, request.max_new_tokens)
            && let Some((id, Request { prompt, max_new_tokens, sampler })) = self.waiting.pop_front()
        {
            self.running.push(Running { id, next: NextToken { slot, id: 0 }, tokens_left: max_new_tokens, sampler });
            prompts.push(prompt);
            slots.push(slot);
        }
        let batches = MicroBatch::pack(prompts, self.batch_tokens);
        if self.is_first_stage && !batches.is_empty() {
            let upcoming = self.waiting.iter().take(images_ahead()).map(|(_, request)| request.prompt.clone());
            self.features.expect(batches.iter().chain(&MicroBatch::pack(upcoming, 0)));
        }
        let pass = Pass { tape: &Tape::inference(self.engine), recomputed_layers: 0 };
        let mut logits = Vec::new();
        for batch in &batches {
            let embed = || self.model.embed(pass.tape, batch, self.features.of(batch, self.model, &pass, true)?);
            let (states, _) = self.pipeline.enter(embed)?;
            let batch_slots: Vec<_> = slots.drain(..batch.sequences.len()).collect();
            let states = self.generation.prefill(batch, &batch_slots, states)?;
            self.pipeline.leave(states, |states| self.generation.logits(states).map(|rows| logits.extend(rows)))?;
            on_prefill(batch.sequences.len());
        }
        Ok(logits)
    }
}
