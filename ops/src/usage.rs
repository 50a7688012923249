//! Counts the memory and the arithmetic that ops on meta tensors would take on a real device.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The counters of one [`crate::Engine::meta`].
#[derive(Default)]
pub struct Usage {
    live_bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
    multiply_adds: AtomicUsize,
}

/// Bytes that count as live until this is dropped.
pub(crate) struct Allocation {
    usage: Arc<Usage>,
    bytes: usize,
}

impl Usage {
    pub fn live_bytes(&self) -> usize {
        self.live_bytes.load(Relaxed)
    }

    /// The most bytes that were live at once since the last call.
    pub fn take_peak_bytes(&self) -> usize {
        self.peak_bytes.swap(self.live_bytes(), Relaxed)
    }

    /// The multiply-adds of the forward matmuls and attention since the last call.
    pub fn take_multiply_adds(&self) -> usize {
        self.multiply_adds.swap(0, Relaxed)
    }

    pub(crate) fn count_multiply_adds(&self, count: usize) {
        self.multiply_adds.fetch_add(count, Relaxed);
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Allocation {
        self.peak_bytes.fetch_max(self.live_bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Allocation { usage: self.clone(), bytes }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.usage.live_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
