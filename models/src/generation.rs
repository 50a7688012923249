//! The cache of the sequences that are being generated, and the two passes that fill it: prefill and decode.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use vlft_data::{MicroBatch, Sequence};
use vlft_ops::{Engine, RowIndex, Segment, Spans, Tape};

use crate::decoder::Decoder;
use crate::layers::{CacheEntry, CachePlacement, Capacity, LayerCache, Sequences};
use crate::{HiddenStates, Model, Pass, Stage};

pub struct Generation<'a> {
    decoder: &'a Decoder,
    tape: Tape,
    capacity: Capacity,
    layers: Range<usize>,
    /// One for each of the layers.
    caches: Vec<CacheEntry>,
    slots: Vec<Option<Slot>>,
    /// How far the cache has ever been taken. Beyond that it needs no clearing.
    used: Capacity,
}

/// One sequence's part of the cache.
struct Slot {
    rows: Range<usize>,
    /// Tokens so far, which take the first of the rows.
    length: usize,
    /// The next token's rotary position.
    position: usize,
    has_reused_rows: bool,
    is_reused: bool,
}

/// The token that a sequence goes on with.
#[derive(Clone, Copy)]
pub struct NextToken {
    pub slot: usize,
    pub id: u32,
}

impl Model {
    /// An empty cache for a stage's layers.
    pub fn generation(&self, engine: &Engine, stage: &Stage, capacity: Capacity) -> Generation<'_> {
        Generation {
            decoder: &self.network.decoder,
            tape: Tape::inference(engine),
            capacity,
            layers: stage.layers.clone(),
            caches: stage.layers.clone().map(|_| CacheEntry::default()).collect(),
            slots: (0..capacity.sequences).map(|_| None).collect(),
            used: Capacity::default(),
        }
    }

    /// The size of that cache.
    pub fn generation_bytes(&self, stage: &Stage, capacity: Capacity) -> usize {
        let blocks = &self.network.decoder.blocks[stage.layers.clone()];
        blocks.iter().map(|block| block.cache_values(capacity)).sum::<usize>() * size_of::<f32>()
    }
}

impl Generation<'_> {
    /// Takes a slot and the first run of free rows for a [`Sequence::prompt`] and its `new_tokens`, if there is room.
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
            position: self.decoder.rope.positions(prompt).iter().flatten().max().map_or(0, |last| last + 1),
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
        let placement = CachePlacement {
            capacity: self.capacity,
            rows: RowIndex::new(engine, reserved.iter().flat_map(|slot| slot.rows.clone().take(slot.length)))?,
            sequences: RowIndex::new(engine, slots.iter().copied())?,
            spans: None,
            reused_rows: reserved.iter().filter(|slot| slot.has_reused_rows).map(|slot| slot.rows.clone()).collect(),
            reused_slots: slots.iter().zip(&reserved).filter(|(_, slot)| slot.is_reused).map(|(&at, _)| at).collect(),
        };
        let caches = self.caches.iter_mut().map(|kept| LayerCache { placement: &placement, kept });
        let pass = Pass { tape: &self.tape, recomputed_layers: 0 };
        self.decoder.advance(&pass, prompts, states, self.layers.clone(), caches)
    }

    /// The input of [`Generation::decode`]'s first layer.
    pub fn embed(&self, tokens: &[NextToken]) -> Result<HiddenStates> {
        self.decoder.look_up(self.tape.engine(), tokens.iter().map(|token| Some(token.id))).map(HiddenStates::from)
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
        let placement = CachePlacement {
            capacity: self.capacity,
            rows: RowIndex::new(engine, spans.iter().map(|span| span.end - 1))?,
            sequences: RowIndex::new(engine, tokens.iter().map(|token| token.slot))?,
            spans: Some(Spans::new(engine, spans.into_iter())?),
            reused_rows: Vec::new(),
            reused_slots: Vec::new(),
        };
        let angles = Some(self.decoder.rope.angles(engine, positions.into_iter())?);
        let segments = vec![Segment::whole(1); tokens.len()];
        let sequences = Sequences { segments, causal: true, angles, tails: None };

        let mut x = states.rows;
        for (block, kept) in self.decoder.blocks[self.layers.clone()].iter().zip(&mut self.caches) {
            x = block.forward(&self.tape, &x, &sequences, Some(LayerCache { placement: &placement, kept }))?;
        }
        Ok(x.into())
    }

    /// From the last layer's output to the logits of each sequence's next token.
    pub fn logits(&self, states: HiddenStates) -> Result<Vec<Vec<f32>>> {
        self.decoder.logits(&self.tape, &states.rows)
    }
}
