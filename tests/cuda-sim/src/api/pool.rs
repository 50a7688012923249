//! The bookkeeping of the two kinds of device memory: plain allocations, and the stream-ordered pool.
//!
//! The pool keeps what is freed until it is trimmed, and stops at a third of the memory, as a Jetson's is reported to.

use std::collections::BTreeMap;

use crate::error::ensure;
use crate::{Result, gb10};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heap {
    Plain,
    Pool,
}

#[derive(Default)]
pub(super) struct Heaps {
    live: BTreeMap<u64, (Heap, usize)>,
    plain: usize,
    pool_used: usize,
    /// What the pool has taken from the system, in use or not.
    pool_reserved: usize,
    pub(super) pool_peak: usize,
}

impl Heaps {
    pub(super) fn available(&self) -> usize {
        gb10::memory_bytes() - self.plain - self.pool_reserved
    }

    /// Counts the memory that `allocate` returns, if there is room for it.
    pub(super) fn take(&mut self, heap: Heap, bytes: usize, allocate: impl FnOnce() -> Result<u64>) -> Result<u64> {
        let (growth, room) = match heap {
            Heap::Plain => (bytes, self.available()),
            Heap::Pool => (
                bytes.saturating_sub(self.pool_reserved - self.pool_used),
                self.available().min(gb10::memory_bytes() / 3 - self.pool_reserved),
            ),
        };
        ensure!(growth <= room, OutOfMemory, "no room for {bytes} bytes");
        let address = allocate()?;
        self.live.insert(address, (heap, bytes));
        match heap {
            Heap::Plain => self.plain += bytes,
            Heap::Pool => {
                self.pool_used += bytes;
                self.pool_reserved += growth;
                self.pool_peak = self.pool_peak.max(self.pool_reserved);
            }
        }
        Ok(address)
    }

    pub(super) fn release(&mut self, address: u64) {
        match self.live.remove(&address) {
            Some((Heap::Plain, bytes)) => self.plain -= bytes,
            Some((Heap::Pool, bytes)) => self.pool_used -= bytes,
            None => {}
        }
    }

    pub(super) fn trim(&mut self, bytes_to_keep: usize) {
        self.pool_reserved = self.pool_reserved.min(bytes_to_keep).max(self.pool_used);
    }
}
