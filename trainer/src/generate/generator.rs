//! Continuous batching: a request may come at any time, and takes the first slot of the KV cache that is free.
//!
//! In a pipeline every stage has its own generator. All get the same requests and tokens, and so make the same choices.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use vlft_data::{MicroBatch, Processor, Sequence};
use vlft_models::{Capacity, Continuation, Generation, Model, Pass};
use vlft_ops::{Engine, Tape, Var};

use super::draft::DraftSources;
use super::sampling::{Choice, TokenSampler};
use super::vote;
use crate::distributed::PipelineComm;
use crate::inputs::features::{Features, images_ahead};
use crate::runtime::Runner;

pub(crate) struct Request {
    pub(crate) prompt: Sequence,
    /// How many views of its images vote on each token.
    pub(crate) views: usize,
    pub(crate) max_new_tokens: usize,
    /// The model answers without its adapter.
    pub(crate) is_for_base: bool,
    pub(super) sampler: TokenSampler,
    pub(super) drafts: DraftSources,
}

/// Requests are numbered from 0, as they are submitted.
pub(crate) type RequestId = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FinishReason {
    /// The event's last token is a stop token, which is not part of the answer.
    Stop,
    /// The answer has reached its limit, or cannot go on within its schema.
    CutOff,
}

/// What one forward pass has added to an answer.
pub(crate) struct TokenEvent {
    pub(crate) request: RequestId,
    /// The accepted tokens of a draft, and then one more.
    pub(crate) choices: Vec<Choice>,
    pub(crate) finish: Option<FinishReason>,
}

/// A request's new tokens, and whether its schema has ended it.
type Chosen = (Vec<Choice>, bool);

struct Running {
    id: RequestId,
    /// One for each view.
    slots: Vec<usize>,
    answer: Vec<u32>,
    /// The tokens that the current pass checks.
    draft: Vec<u32>,
    max_new_tokens: usize,
    sampler: TokenSampler,
    drafts: DraftSources,
}

pub(crate) struct Generator<'a> {
    engine: &'a Engine,
    model: &'a Model,
    processor: &'a Processor,
    pipeline: &'a PipelineComm,
    /// Only the first stage of a pipeline prepares images.
    is_first_stage: bool,
    features: &'a mut Features,
    /// Prompts are packed up to this many tokens.
    batch_tokens: usize,
    /// A step starts no more requests once their prompts have this many tokens, so that the others' answers go on.
    pub(crate) prefill_tokens: usize,
    /// All running requests are for the same model.
    is_base: bool,
    draft_tokens: usize,
    generation: Generation<'a>,
    waiting: VecDeque<(RequestId, Request)>,
    running: Vec<Running>,
    submitted: usize,
}

impl<'a> Generator<'a> {
    pub(crate) fn new(runner: &'a mut Runner, capacity: Capacity) -> Self {
        runner.model.disable_adapter(false);
        Self {
            generation: runner.model.generation(&runner.engine, &runner.ranks[runner.group.rank()].stage, capacity),
            is_first_stage: runner.dims().is_first(),
            engine: &runner.engine,
            model: &runner.model,
            processor: &runner.processor,
            pipeline: &runner.pipeline,
            features: &mut runner.features,
            batch_tokens: runner.execution.batch_tokens,
            prefill_tokens: usize::MAX,
            is_base: false,
            draft_tokens: runner.ranks.iter().map(|rank| rank.kv_cache_cost.draft_tokens).min().unwrap_or(0),
            waiting: VecDeque::new(),
            running: Vec::new(),
            submitted: 0,
        }
    }

    pub(crate) fn submit(&mut self, request: Request) -> RequestId {
        self.waiting.push_back((self.submitted, request));
        self.submitted += 1;
        self.submitted - 1
    }

    /// Drops a request, and frees its slot.
    pub(crate) fn cancel(&mut self, request: RequestId) {
        self.waiting.retain(|(id, _)| *id != request);
        let cancelled = self.running.extract_if(.., |running| running.id == request);
        cancelled.flat_map(|running| running.slots).for_each(|slot| self.generation.release(slot));
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Gives each running request its next tokens, and starts the waiting requests that fit in the KV cache.
    /// `on_prefill` is called with the number of requests that have just been started.
    pub(crate) fn step(&mut self, on_prefill: impl FnMut(usize)) -> Result<Vec<TokenEvent>> {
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
        for Running { slots, answer, draft, max_new_tokens, drafts, .. } in &mut requests {
            *draft = drafts.draft(answer, self.draft_tokens.min(*max_new_tokens - answer.len() - 1));
            let ids = Vec::from_iter(answer.last().into_iter().chain(&*draft).copied());
            inputs.extend(slots.iter().map(|&slot| Continuation { slot, ids: ids.clone() }));
        }
        let (states, _) = self.pipeline.enter(|| self.generation.embed(&inputs))?;
        let states = self.generation.decode(&inputs, states)?;
        let mut chosen = Vec::new();
        self.pipeline.leave(states, |states| {
            chosen = self.choose(&mut requests, &[self.generation.final_norm(states)?])?;
            Ok(())
        })?;
        self.advance(requests, chosen)
    }

    /// Each request's new tokens: the model's own choices, as far as they equal the draft, and its first one that does
    /// not. `normed` has the output head's inputs, from one or more passes.
    fn choose(&self, requests: &mut [Running], normed: &[Var]) -> Result<Vec<Chosen>> {
        let shapes = Vec::from_iter(requests.iter().map(|request| [request.slots.len(), 1 + request.draft.len()]));
        let logits = self.generation.logits(&vote::mean_over_views(self.engine, normed, &shapes)?)?;
        let most_likely = logits.most_likely()?;
        let mut chosen = Vec::new();
        let mut first_row = 0;
        for Running { draft, sampler, .. } in requests {
            let mut choices = Vec::new();
            let mut is_stuck = false;
            for at in 0..=draft.len() {
                let Some(choice) = sampler.choose(&logits, first_row + at, most_likely[first_row + at])? else {
                    is_stuck = true;
                    break;
                };
                let id = choice.token.id;
                choices.push(choice);
                if draft.get(at) != Some(&id) || self.processor.stop_tokens.contains(&id) {
                    break;
                }
            }
            chosen.push((choices, is_stuck));
            first_row += 1 + draft.len();
        }
        Ok(chosen)
    }

    /// Adds the tokens that the last stage has `chosen` to the answers, and frees the slots of those that have ended.
    fn advance(&mut self, requests: Vec<Running>, chosen: Vec<Chosen>) -> Result<Vec<TokenEvent>> {
        let mut events = Vec::new();
        for (mut request, (choices, is_stuck)) in requests.into_iter().zip(self.pipeline.broadcast_from_last(chosen)?) {
            request
                .slots
                .iter()
                .for_each(|&slot| self.generation.reject(slot, 1 + request.draft.len() - choices.len()));
            request.answer.extend(choices.iter().map(|choice| choice.token.id));
            let stop =
                request.answer.last().filter(|id| self.processor.stop_tokens.contains(id)).map(|_| FinishReason::Stop);
            let is_cut_off = is_stuck || request.answer.len() == request.max_new_tokens;
            let finish = stop.or(is_cut_off.then_some(FinishReason::CutOff));
            events.push(TokenEvent { request: request.id, choices, finish });
            match finish {
                Some(_) => request.slots.into_iter().for_each(|slot| self.generation.release(slot)),
                None => self.running.push(request),
            }
        }
        Ok(events)
    }

    /// Starts waiting requests in their order, as long as there is room.
    fn prefill(&mut self, mut on_prefill: impl FnMut(usize)) -> Result<Vec<TokenEvent>> {
        if let Some((_, next)) = self.waiting.front().filter(|_| self.running.is_empty()) {
            self.is_base = next.is_for_base;
            self.model.disable_adapter(self.is_base);
        }
        let mut prompts = Vec::<Sequence>::new();
        let mut requests = Vec::new();
        while let Some((_, request)) = self.waiting.front().filter(|(_, next)| next.is_for_base == self.is_base)
            && prompts.iter().map(|prompt| prompt.ids.len()).sum::<usize>() < self.prefill_tokens
            && let Some(slots) = reserve(&mut self.generation, request)
            && let Some((id, Request { prompt, views, max_new_tokens, sampler, drafts, .. })) = self.waiting.pop_front()
        {
            requests.push(Running {
                id,
                slots,
                answer: Vec::new(),
                draft: Vec::new(),
                max_new_tokens,
                sampler,
                drafts,
            });
            prompts.extend(vote::views_of(&prompt, views));
        }
        if prompts.is_empty() {
            return Ok(Vec::new());
        }
        let batches = MicroBatch::pack(prompts, self.batch_tokens);
        if self.is_first_stage {
            let upcoming = self.waiting.iter().flat_map(|(_, request)| vote::views_of(&request.prompt, request.views));
            let upcoming = upcoming.take(images_ahead());
            self.features.expect(batches.iter().chain(&MicroBatch::pack(upcoming, 0)));
        }
        let pass = Pass { tape: &Tape::inference(self.engine), recomputed_layers: 0 };
        let mut chosen = Vec::new();
        let all_slots = Vec::from_iter(requests.iter().flat_map(|request| request.slots.clone()));
        let mut slots = &all_slots[..];
        let mut rest = &mut requests[..];
        let mut normed = Vec::new();
        for batch in &batches {
            let embed = || self.model.embed(pass.tape, batch, self.features.of(batch, self.model, &pass, true)?);
            let (states, _) = self.pipeline.enter(embed)?;
            let filled = slots.split_off(..batch.sequences.len()).unwrap_or_default();
            let states = self.generation.prefill(batch, filled, states)?;
            self.pipeline.leave(states, |states| self.generation.final_norm(states).map(|rows| normed.push(rows)))?;
            // A request's views may be spread over several batches, so tokens are chosen where both end together.
            let Some(last) = rest.iter().position(|request| request.slots.last() == filled.last()) else { continue };
            let started = rest.split_off_mut(..=last).unwrap_or_default();
            if !normed.is_empty() {
                chosen.extend(self.choose(started, &std::mem::take(&mut normed))?);
            }
            on_prefill(started.len());
        }
        self.advance(requests, chosen)
    }
}

/// A slot for each of the request's views, if all of them fit.
fn reserve(generation: &mut Generation, request: &Request) -> Option<Vec<usize>> {
    let free = (0..request.views).map_while(|_| generation.reserve(&request.prompt, request.max_new_tokens));
    let slots = Vec::from_iter(free);
    if slots.len() < request.views {
        slots.into_iter().for_each(|slot| generation.release(slot));
        return None;
    }
    Some(slots)
}
