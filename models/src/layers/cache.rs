//! A layer's cache during generation: attention's keys and values, or a recurrent state.

use std::any::Any;
use std::ops::Range;

use anyhow::{Context, Result};
use vlft_ops::{RowIndex, Spans};

/// The size of the cache.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// In all sequences together.
    pub tokens: usize,
    pub sequences: usize,
}

impl Capacity {
    /// Room for the largest batch of `size` consecutive sequences, each with so many `tokens`.
    pub fn for_batches(tokens: &[usize], size: usize) -> Self {
        let largest = tokens.chunks(size).map(|batch| batch.iter().sum()).max();
        Self { tokens: largest.unwrap_or(0), sequences: size.min(tokens.len()) }
    }
}

/// Where a pass's tokens go in the cache. It is the same for every layer.
pub(crate) struct CachePlacement {
    pub(crate) capacity: Capacity,
    /// The place of each of the pass's rows.
    pub(crate) rows: RowIndex,
    /// The slot of each of the pass's sequences.
    pub(crate) sequences: RowIndex,
    /// Each sequence's places so far, where the pass adds one token to each. Absent where it holds whole prompts.
    pub(crate) spans: Option<Spans>,
    /// The rows and the slots that the pass's prompts take over from finished sequences. A layer clears them first.
    pub(crate) reused_rows: Vec<Range<usize>>,
    pub(crate) reused_slots: Vec<usize>,
}

/// One layer's part of the cache, whose type its mixer chooses.
#[derive(Default)]
pub(crate) struct CacheEntry(Option<Box<dyn Any>>);

/// What a mixer is given during generation.
pub(crate) struct LayerCache<'a> {
    pub(crate) placement: &'a CachePlacement,
    pub(crate) kept: &'a mut CacheEntry,
}

impl CacheEntry {
    /// `create` runs in the first pass.
    pub(crate) fn get_or_create<T: Any>(&mut self, create: impl FnOnce() -> Result<T>) -> Result<&T> {
        let kept = match &mut self.0 {
            Some(kept) => kept,
            empty => empty.insert(Box::new(create()?)),
        };
        kept.downcast_ref().context("a mixer keeps values of one type")
    }
}
