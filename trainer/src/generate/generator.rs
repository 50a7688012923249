//! Continuous batching: a request may come at any time, and takes the first slot of the KV cache that is free.
//!
//! In a pipeline every stage has its own generator. All get the same requests and tokens, and so make the same choices.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use vlft_data::{MicroBatch, Processor, Sequence};
use vlft_models::{Capacity, Continuation, Generation, HiddenStates, Model, Pass};
use vlft_ops::{Engine, Tape, Token};

use super::draft::DraftSources;
use super::sampling::TokenSampler;
use crate::distributed::PipelineComm;
use crate::inputs::features::{Features, images_ahead};
use crate::runtime::Runner;

pub(super) struct Request {
    pub(super) prompt: Sequence,
    pub(super) max_new_tokens: usize,
    pub(super) sampler: TokenSampler,
    pub(super) drafts: DraftSources,
}

/// Requests are numbered from 0, as they are submitted.
pub(super) type RequestId = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FinishReason {
    /// The event's last token is a stop token, which is not part of the answer.
    Stop,
    Length,
}

/// What one forward pass has added to an answer.
pub(super) struct TokenEvent {
    pub(super) request: RequestId,
    /// The accepted tokens of a draft, and then one more.
    pub(super) tokens: Vec<Token>,
    pub(super) finish: Option<FinishReason>,
}

struct Running {
    id: RequestId,
    slot: usize,
    answer: Vec<u32>,
    /// The tokens that the current pass checks.
    draft: Vec<u32>,
    max_new_tokens: usize,
    sampler: TokenSampler,
    drafts: DraftSources,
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
    draft_tokens: usize,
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
            draft_tokens: runner.ranks.iter().map(|rank| rank.kv_cache_cost.draft_tokens).min().unwrap_or(0),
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

    /// Gives each running request its next tokens, and starts the waiting requests that fit in the KV cache.
    /// `on_prefill` is called after each prefill batch, with its number of prompts.
    pub(super) fn step(&mut self, on_prefill: impl FnMut(usize)) -> Result<Vec<TokenEvent>> {
        let mut events = self.decode()?;
        events.extend(self.prefill(on_prefill)?);
        let is_stuck = events.is_empty() && !self.waiting.is_empty();
        ensure!(!is_stuck, "a request is larger than the whole KV cache");
        Ok(events)
    }

    fn decode(&mut self) -> Result<Vec<TokenEvent>> {
        let mut requests = std::mem::take(&mut self.running);
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        let mut inputs = Vec::new();
        for Running { slot, answer, draft, max_new_tokens, drafts, .. } in &mut requests {
            *draft = drafts.draft(answer, self.draft_tokens.min(*max_new_tokens - answer.len() - 1));
            inputs.push(Continuation { slot: *slot, ids: answer.last().into_iter().chain(&*draft).copied().collect() });
        }
        let (states, _) = self.pipeline.enter(|| self.generation.embed(&inputs))?;
        let states = self.generation.decode(&inputs, states)?;
        let chosen = self.choose(&mut requests, states)?;
        self.advance(requests, chosen)
    }

    /// Each request's new tokens, if this is the last stage: the model's own choices, as far as they equal the draft,
    /// and its first one that does not.
    fn choose(&self, requests: &mut [Running], states: HiddenStates) -> Result<Vec<Vec<Token>>> {
        let mut chosen = Vec::new();
        self.pipeline.leave(states, |states| {
            let logits = self.generation.logits(states)?;
            let most_likely = logits.most_likely()?;
            let mut first_row = 0;
            for Running { draft, sampler, .. } in requests {
                let mut tokens = Vec::new();
                for at in 0..=draft.len() {
                    let token = sampler.choose(&logits, first_row + at, most_likely[first_row + at])?;
                    tokens.push(token);
                    if draft.get(at) != Some(&token.id) || self.processor.stop_tokens.contains(&token.id) {
                        break;
                    }
                }
                chosen.push(tokens);
                first_row += 1 + draft.len();
            }
            Ok(())
        })?;
        Ok(chosen)
    }

    /// Adds the tokens that the last stage has `chosen` to the answers, and frees the slots of those that have ended.
    fn advance(&mut self, requests: Vec<Running>, chosen: Vec<Vec<Token>>) -> Result<Vec<TokenEvent>> {
        let mut events = Vec::new();
        for (mut request, tokens) in requests.into_iter().zip(self.pipeline.broadcast_from_last(chosen)?) {
            self.generation.reject(request.slot, 1 + request.draft.len() - tokens.len());
            request.answer.extend(tokens.iter().map(|token| token.id));
            let stop =
                request.answer.last().filter(|id| self.processor.stop_tokens.contains(id)).map(|_| FinishReason::Stop);
            let finish = stop.or((request.answer.len() == request.max_new_tokens).then_some(FinishReason::Length));
            events.push(TokenEvent { request: request.id, tokens, finish });
            match finish {
                Some(_) => self.generation.release(request.slot),
                None => self.running.push(request),
            }
        }
        Ok(events)
    }

    /// Starts waiting requests in their order, as long as there is room.
    fn prefill(&mut self, mut on_prefill: impl FnMut(usize)) -> Result<Vec<TokenEvent>> {
        let mut prompts = Vec::new();
        let mut requests = Vec::new();
        while let Some((_, request)) = self.waiting.front()
            && let Some(slot) = self.generation.reserve(&request.prompt, request.max_new_tokens)
            && let Some((id, Request { prompt, max_new_tokens, sampler, drafts })) = self.waiting.pop_front()
        {
            requests.push(Running { id, slot, answer: Vec::new(), draft: Vec::new(), max_new_tokens, sampler, drafts });
            prompts.push(prompt);
        }
        if prompts.is_empty() {
            return Ok(Vec::new());
        }
        let batches = MicroBatch::pack(prompts, self.batch_tokens);
        if self.is_first_stage {
            let upcoming = self.waiting.iter().take(images_ahead()).map(|(_, request)| request.prompt.clone());
            self.features.expect(batches.iter().chain(&MicroBatch::pack(upcoming, 0)));
        }
        let pass = Pass { tape: &Tape::inference(self.engine), recomputed_layers: 0 };
        let mut chosen = Vec::new();
        let mut rest = &mut requests[..];
        for batch in &batches {
            let embed = || self.model.embed(pass.tape, batch, self.features.of(batch, self.model, &pass, true)?);
            let (states, _) = self.pipeline.enter(embed)?;
            let started = rest.split_off_mut(..batch.sequences.len()).unwrap_or_default();
            let slots = Vec::from_iter(started.iter().map(|request| request.slot));
            let states = self.generation.prefill(batch, &slots, states)?;
            chosen.extend(self.choose(started, states)?);
            on_prefill(slots.len());
        }
        self.advance(requests, chosen)
    }
}
