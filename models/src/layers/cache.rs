//! The cache in generation: attention's keys and values, and recurrent states.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use vlft_ops::{RowIndex, Spans};

/// The size of the cache.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// In all sequences together.
    pub tokens: usize,
    pub sequences: usize,
}

impl Capacity {
    /// The capacity for any batch of `size` consecutive sequences. `tokens` has each sequence's length.
    pub fn for_batches(tokens: &[usize], size: usize) -> Self {
        let largest = tokens.chunks(size).map(|batch| batch.iter().sum()).max();
        Self { tokens: largest.unwrap_or(0), sequences: size.min(tokens.len()) }
    }
}

/// What the layers have cached, by module name. Each mixer chooses its entry's type.
pub(crate) type CacheEntries = RefCell<HashMap<String, Rc<dyn Any>>>;

/// The cache, with where one pass's tokens go in it.
pub(crate) struct Cache<'a> {
    pub(crate) entries: &'a CacheEntries,
    pub(crate) capacity: Capacity,
    /// The cache row of each of the pass's rows.
    pub(crate) rows: RowIndex,
    /// The slot of each of the pass's sequences.
    pub(crate) slots: RowIndex,
    /// In a decode step, each sequence's cache rows so far. Absent in a prefill.
    pub(crate) spans: Option<Spans>,
    /// The rows and the slots that a prefill takes over from finished sequences. A layer must clear them first.
    pub(crate) reused_rows: Vec<Range<usize>>,
    pub(crate) reused_slots: Vec<usize>,
}

impl Cache<'_> {
    /// A module's entry, which `create` makes in the first pass.
    pub(crate) fn entry<T: Any>(&self, module: &str, create: impl FnOnce() -> Result<T>) -> Result<Rc<T>> {
        let mut entries = self.entries.borrow_mut();
        if !entries.contains_key(module) {
            entries.insert(module.to_owned(), Rc::new(create()?));
        }
        entries[module].clone().downcast().map_err(|_| anyhow!("the cache entry of {module} has another type"))
    }
}
