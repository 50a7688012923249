//! The cache of the sequences that are being generated, and the two passes that fill it: prefill and decode.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use vlft_data::{MicroBatch, Sequence};
use vlft_ops::{Engine, Logits, RowIndex, Tape, Var};

use crate::language::ImageFeatures;
use crate::layers::{Accepted, Cache, CacheEntries, Capacity, Context, DecodeSpans, HiddenStates, Pass, Sequences};
use crate::{Model, Stage};

pub struct Generation<'a> {
    model: &'a Model,
    tape: Tape,
    capacity: Capacity,
    layers: Range<usize>,
    entries: CacheEntries,
    slots: Vec<Option<Slot>>,
    /// The slots from this one on have never been used, and need no clearing.
    first_unused_slot: usize,
}

/// One sequence's part of the cache.
struct Slot {
    rows: Range<usize>,
    /// How many of the rows are filled.
    length: usize,
    /// The next token's rotary position.
    position: usize,
    is_reused: bool,
    /// The sequence's rows in the last pass, if that pass had drafts. Rejected tokens are taken off their end.
    drafted_rows: Option<Range<usize>>,
}

/// A sequence's input to a decode step.
pub struct Continuation {
    pub slot: usize,
    /// The latest token, followed by a draft of the next ones, which may be empty.
    pub ids: Vec<u32>,
}

impl Model {
    /// An empty cache for a stage's layers.
    pub fn generation(&self, engine: &Engine, stage: &Stage, capacity: Capacity) -> Generation<'_> {
        Generation {
            model: self,
            tape: Tape::inference(engine),
            capacity,
            layers: stage.layers.clone(),
            entries: CacheEntries::default(),
            slots: (0..capacity.sequences).map(|_| None).collect(),
            first_unused_slot: 0,
        }
    }
}

impl Generation<'_> {
    /// Takes a slot and the first free range of rows for a [`Sequence::prompt`] and its `new_tokens`, if there is room.
    pub fn reserve(&mut self, prompt: &Sequence, new_tokens: usize) -> Option<usize> {
        let slot = self.slots.iter().position(Option::is_none)?;
        let taken = || self.slots.iter().flatten().map(|slot| &slot.rows);
        let is_free = |rows: &Range<usize>| {
            rows.end <= self.capacity.tokens && taken().all(|other| other.end <= rows.start || rows.end <= other.start)
        };
        let starts = taken().map(|rows| rows.end).chain([0]);
        let candidates = starts.map(|start| start..start + prompt.ids.len() + new_tokens);
        let rows = candidates.filter(is_free).min_by_key(|rows| rows.start)?;
        self.slots[slot] = Some(Slot {
            length: prompt.ids.len(),
            position: self.model.network.decoder.positions(prompt).iter().flatten().max().map_or(0, |last| last + 1),
            is_reused: slot < self.first_unused_slot,
            drafted_rows: None,
            rows,
        });
        self.first_unused_slot = self.first_unused_slot.max(slot + 1);
        Some(slot)
    }

    pub fn release(&mut self, slot: usize) {
        self.slots[slot] = None;
    }

    /// Runs whole prompts, for which `slots` have been reserved.
    pub fn prefill(&mut self, prompts: &MicroBatch, slots: &[usize], states: HiddenStates) -> Result<HiddenStates> {
        let accepted = self.take_accepted()?;
        let engine = self.tape.engine();
        let reserved = slots.iter().map(|&slot| self.slots[slot].as_ref()).collect::<Option<Vec<_>>>();
        let reserved = reserved.context("a prompt has no slot in the KV cache")?;
        let cache = Cache {
            entries: &self.entries,
            capacity: self.capacity,
            rows: RowIndex::new(engine, reserved.iter().flat_map(|slot| slot.rows.clone().take(slot.length)))?,
            slots: RowIndex::new(engine, slots.iter().copied())?,
            spans: None,
            has_drafts: false,
            accepted,
            reused_slots: slots.iter().zip(&reserved).filter(|(_, slot)| slot.is_reused).map(|(&at, _)| at).collect(),
        };
        let pass = Pass { tape: &self.tape, recomputed_layers: 0 };
        self.model.forward_with_cache(&pass, self.layers.clone(), prompts, states, Some(&cache))
    }

    /// The input of [`Generation::decode`]'s first layer.
    pub fn embed(&self, inputs: &[Continuation]) -> Result<HiddenStates> {
        let ids = Vec::from_iter(inputs.iter().flat_map(|input| &input.ids).copied().map(Some));
        self.model.network.decoder.embed(&self.tape, &ids, ImageFeatures::default())
    }

    /// Appends each input's tokens to its sequence. The result has a row for each token.
    pub fn decode(&mut self, inputs: &[Continuation], states: HiddenStates) -> Result<HiddenStates> {
        let accepted = self.take_accepted()?;
        let engine = self.tape.engine();
        let has_drafts = inputs.iter().any(|input| input.ids.len() > 1);
        let mut positions = Vec::new();
        let mut spans = Vec::new();
        for Continuation { slot, ids } in inputs {
            let slot = self.slots[*slot].as_mut().context("a sequence has no slot in the KV cache")?;
            ensure!(
                slot.length + ids.len() <= slot.rows.len(),
                "a sequence exceeds its {} rows of the KV cache",
                slot.rows.len()
            );
            slot.drafted_rows = has_drafts.then_some(spans.len()..spans.len() + ids.len());
            for _ in ids {
                positions.push([slot.position; 3]);
                slot.position += 1;
                slot.length += 1;
                spans.push(slot.rows.start..slot.rows.start + slot.length);
            }
        }
        let cache = Cache {
            entries: &self.entries,
            capacity: self.capacity,
            rows: RowIndex::new(engine, spans.iter().map(|span| span.end - 1))?,
            slots: RowIndex::new(engine, inputs.iter().map(|input| input.slot))?,
            spans: Some(DecodeSpans::new(spans)),
            reused_slots: Vec::new(),
            has_drafts,
            accepted,
        };
        // The spans are the causal mask.
        let sequences = &Rc::new(Sequences::bidirectional(inputs.iter().map(|input| input.ids.len()), positions));
        let context = Context { tape: &self.tape, sequences, cache: Some(&cache) };
        let blocks = &self.model.network.decoder.blocks()[self.layers.clone()];
        blocks.iter().try_fold(states, |states, block| block.forward(&context, states))
    }

    /// Takes back the last `count` tokens of a sequence's draft. The next pass overwrites their keys and values.
    pub fn reject(&mut self, slot: usize, count: usize) {
        if let Some(Slot { length, position, drafted_rows: Some(rows), .. }) = &mut self.slots[slot] {
            [length, position, &mut rows.end].into_iter().for_each(|end| *end -= count);
        }
    }

    /// The output head's input, for each row of the last layer's output.
    pub fn final_norm(&self, states: HiddenStates) -> Result<Var> {
        self.model.network.decoder.final_norm(&self.tape, &states.x)
    }

    /// For each row of [`Generation::final_norm`], the logits of the token that follows.
    pub fn logits(&self, normed: &Var) -> Result<Logits<'_>> {
        self.tape.logits(normed, self.model.network.decoder.lm_head()?)
    }

    fn take_accepted(&mut self) -> Result<Option<Accepted>> {
        let kept =
            self.slots.iter_mut().enumerate().filter_map(|(at, slot)| Some((at, slot.as_mut()?.drafted_rows.take()?)));
        let (slots, rows): (Vec<_>, Vec<_>) = kept.unzip();
        if slots.is_empty() {
            return Ok(None);
        }
        Ok(Some(Accepted {
            lengths: rows.iter().map(Range::len).collect(),
            rows: RowIndex::new(self.tape.engine(), rows.into_iter().flatten())?,
            slots: RowIndex::new(self.tape.engine(), slots)?,
        }))
    }
}
