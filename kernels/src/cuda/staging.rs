//! Pinned memory, through which every upload goes.
//!
//! A copy from pageable memory may wait for all queued work, but a copy from pinned memory is asynchronous. The host
//! fills one half of the buffer while the device reads the other, and waits only when it is a whole half ahead.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, result};
use rayon::prelude::*;

use super::{Error, Result};

const HALF_BYTES: usize = if cfg!(test) { 1 << 20 } else { 16 << 20 };
/// Threads fill a half in parts of this size. A fast disk needs several reads in flight.
const PART_BYTES: usize = HALF_BYTES / 16;

pub(super) struct Staging {
    stream: Arc<CudaStream>,
    /// The pinned buffer, of two halves.
    memory: *mut u8,
    /// For each half, the event that follows the last copy from that half.
    emptied: [CudaEvent; 2],
    half: usize,
    used: usize,
}

// SAFETY: the memory belongs to this value alone, and the driver lets any thread use and free it.
unsafe impl Send for Staging {}

impl Staging {
    pub(super) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        // Making an event also binds the context to this thread.
        let emptied = [stream.context().new_event(None)?, stream.context().new_event(None)?];
        // SAFETY: the bytes are set here, before anything can borrow them.
        let memory = unsafe {
            let memory = result::malloc_host(2 * HALF_BYTES, 0)?.cast::<u8>();
            memory.write_bytes(0, 2 * HALF_BYTES);
            memory
        };
        Ok(Self { stream: stream.clone(), memory, emptied, half: 0, used: 0 })
    }

    /// Queues a copy of `len` bytes, which `read(offset, out)` gives a part at a time.
    ///
    /// # Safety
    ///
    /// The device must have `len` bytes at `to`.
    pub(super) unsafe fn send(
        &mut self,
        to: u64,
        len: usize,
        read: impl Fn(usize, &mut [u8]) -> std::io::Result<()> + Sync,
    ) -> Result<()> {
        for offset in (0..len).step_by(HALF_BYTES) {
            let size = HALF_BYTES.min(len - offset);
            if self.used + size > HALF_BYTES {
                self.emptied[self.half].record(&self.stream)?;
                self.emptied[1 - self.half].synchronize()?;
                (self.half, self.used) = (1 - self.half, 0);
            }
            let start = self.memory.wrapping_add(self.half * HALF_BYTES + self.used);
            // SAFETY: the piece lies within this half, after all that queued copies still read.
            let piece = unsafe { std::slice::from_raw_parts_mut(start, size) };
            let parts = piece.par_chunks_mut(PART_BYTES).enumerate();
            let filled = parts.try_for_each(|(number, part)| read(offset + number * PART_BYTES, part));
            filled.map_err(|error| Error::Message(error.to_string()))?;
            self.used += size;
            // SAFETY: the caller vouches for the destination, and the piece is left alone until the copy is done.
            unsafe { result::memcpy_htod_async(to + offset as u64, piece, self.stream.cu_stream()) }?;
        }
        Ok(())
    }

    /// Waits for all that has been queued, which frees both halves.
    pub(super) fn wait(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        self.used = 0;
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.wait().is_ok() {
            // SAFETY: the memory came from `malloc_host`, and no copy is reading it.
            unsafe { result::free_host(self.memory.cast()) }.ok();
        }
    }
}
