//! The cache of the sequences that are being generated, and the two passes that fill it: prefill and decode.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use vlft_data::{MicroBatch, Sequence};
use vlft_ops::{Engine, RowIndex, Spans, Tape};

use crate::language::ImageFeatures;
use crate::layers::{Cache, CacheEntries, Capacity, Context, HiddenStates, Pass, Sequences};
use crate::{Model, Stage};

pub struct Generation<'a> {
    model: &'a Model,
    tape: Tape,
    capacity: Capacity,
    layers: Range<usize>,
    entries: CacheEntries,
    slots: Vec<Option<Slot>>,
    /// The high-water mark of rows and slots. Those above it have never been written, and need no clearing.
    used: Capacity,
}

/// One sequence's part of the cache.
struct Slot {
    rows: Range<usize>,
    /// How many of the rows are filled.
    length: usize,
    /// The next token's rotary position.
    position: usize,
    has_reused_rows: bool,
    is_reused: bool,
}

/// A sequence's latest token, which the next decode step takes as its input.
#[derive(Clone, Copy)]
pub struct NextToken {
    pub slot: usize,
    pub id: u32,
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
            used: Capacity::default(),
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
        let used = self.used;
        self.used = Capacity { tokens: used.tokens.max(rows.end), sequences: used.sequences.max(slot + 1) };
        self.slots[slot] = Some(Slot {
            length: prompt.ids.len(),
            position: self.model.network.decoder.positions(prompt).iter().flatten().max().map_or(0, |last| last + 1),
            has_reused_rows: rows.start < used.tokens,
            is_reused: slot < used.sequences,
            rows,
        });
        Some(slot)
    }

    pub fn release(&mut self, slot: usize) {
        self.slots[slot] = None;
    }

    /// Runs whole prompts, for which `slots` have been reserved.
    pub fn prefill(&mut self, prompts: &MicroBatch, slots: &[usize], states: HiddenStates) -> Result<HiddenStates> {
        let engine = self.tape.engine();
        let reserved = slots.iter().map(|&slot| self.slots[slot].as_ref()).collect::<Option<Vec<_>>>();
        let reserved = reserved.context("a prompt has no slot in the KV cache")?;
        let cache = Cache {
            entries: &self.entries,
            capacity: self.capacity,
            rows: RowIndex::new(engine, reserved.iter().flat_map(|slot| slot.rows.clone().take(slot.length)))?,
            slots: RowIndex::new(engine, slots.iter().copied())?,
            spans: None,
            reused_rows: reserved.iter().filter(|slot| slot.has_reused_rows).map(|slot| slot.rows.clone()).collect(),
            reused_slots: slots.iter().zip(&reserved).filter(|(_, slot)| slot.is_reused).map(|(&at, _)| at).collect(),
        };
        let pass = Pass { tape: &self.tape, recomputed_layers: 0 };
        self.model.forward_with_cache(&pass, self.layers.clone(), prompts, states, Some(&cache))
    }

    /// The input of [`Generation::decode`]'s first layer.
    pub fn embed(&self, tokens: &[NextToken]) -> Result<HiddenStates> {
        let ids = Vec::from_iter(tokens.iter().map(|token| Some(token.id)));
        self.model.network.decoder.embed(&self.tape, &ids, ImageFeatures::default())
    }

    /// Runs one more token of each of some sequences.
    pub fn decode(&mut self, tokens: &[NextToken], states: HiddenStates) -> Result<HiddenStates> {
        let engine = self.tape.engine();
        let mut positions = Vec::new();
        let mut spans = Vec::new();
        for token in tokens {
            let slot = self.slots[token.slot].as_mut().context("a sequence has no slot in the KV cache")?;
            ensure!(slot.length < slot.rows.len(), "a sequence exceeds its {} rows of the KV cache", slot.rows.len());
            positions.push([slot.position; 3]);
            slot.position += 1;
            slot.length += 1;
            spans.push(slot.rows.start..slot.rows.start + slot.length);
        }
        let cache = Cache {
            entries: &self.entries,
            capacity: self.capacity,
            rows: RowIndex::new(engine, spans.iter().map(|span| span.end - 1))?,
            slots: RowIndex::new(engine, tokens.iter().map(|token| token.slot))?,
            spans: Some(Spans::new(engine, spans.into_iter())?),
            reused_rows: Vec::new(),
            reused_slots: Vec::new(),
        };
        // A sequence of one token needs no mask.
        let sequences = &Rc::new(Sequences::bidirectional(vec![1; tokens.len()], positions));
        let context = Context { tape: &self.tape, sequences, cache: Some(&cache) };
        let blocks = &self.model.network.decoder.blocks()[self.layers.clone()];
        blocks.iter().try_fold(states, |states, block| block.forward(&context, states))
    }

    /// The logits of each sequence's next token, from the last layer's output.
    pub fn logits(&self, states: HiddenStates) -> Result<Vec<Vec<f32>>> {
        let decoder = &self.model.network.decoder;
        self.tape.logits(&decoder.final_norm(&self.tape, &states.x)?, decoder.lm_head()?)
    }
}
