//! The cache in generation: attention's keys and values, and recurrent states.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use vlft_ops::{Engine, RowIndex, Spans};

/// The size of the cache.
#[derive(Clone, Copy, Debug, Default)]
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

    /// For `count` copies of each sequence.
    pub fn times(self, count: usize) -> Self {
        Self { tokens: self.tokens.saturating_mul(count), sequences: self.sequences * count }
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
    /// Absent in a prefill.
    pub(crate) spans: Option<DecodeSpans>,
    /// The slots that a prefill takes over from finished sequences. A recurrent layer must clear them first.
    pub(crate) reused_slots: Vec<usize>,
    /// Some of the pass's rows may be rejected, so a recurrent layer must not store its states yet.
    pub(crate) has_drafts: bool,
    /// After a pass with drafts: the rows of it that a recurrent layer must now add to its states.
    pub(crate) accepted: Option<Accepted>,
}

/// For each row of a decode step, the cache rows of its sequence up to its own.
pub(crate) struct DecodeSpans {
    pub(crate) whole: Vec<Range<usize>>,
    /// By window. Layers with the same one share an upload.
    uploaded: RefCell<HashMap<usize, Spans>>,
}

impl DecodeSpans {
    pub(crate) fn new(whole: Vec<Range<usize>>) -> Self {
        Self { whole, uploaded: RefCell::default() }
    }

    /// The last `window` rows of each span.
    pub(crate) fn within(&self, engine: &Engine, window: usize) -> Result<Spans> {
        let spans = self.whole.iter().map(|span| span.end - span.len().min(window)..span.end);
        Ok(match self.uploaded.borrow_mut().entry(window) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Spans::new(engine, spans)?).clone(),
        })
    }
}

/// The rows that some sequences have kept of a pass with drafts.
pub(crate) struct Accepted {
    pub(crate) rows: RowIndex,
    /// For each sequence.
    pub(crate) lengths: Vec<usize>,
    pub(crate) slots: RowIndex,
}

impl Cache<'_> {
    /// A module's entry, which `create` makes in the first pass.
    pub(crate) fn entry<T: Any>(&self, module: &str, create: impl FnOnce(Capacity) -> Result<T>) -> Result<Rc<T>> {
        let mut entries = self.entries.borrow_mut();
        if !entries.contains_key(module) {
            entries.insert(module.to_owned(), Rc::new(create(self.capacity)?));
        }
        entries[module].clone().downcast().map_err(|_| anyhow!("the cache entry of {module} has another type"))
    }
}
