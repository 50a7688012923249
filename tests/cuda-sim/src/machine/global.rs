//! Device memory.
//!
//! A device address is not a host pointer. Its high bits number an allocation and its low bits are an offset, so
//! every access finds its bounds at once. Numbers are never reused, so a stale address stays invalid.

use std::cell::UnsafeCell;

use super::POISON;
use crate::error::{ensure, error};
use crate::{Error, Result};

const OFFSET_BITS: u32 = 36;
/// Above every host pointer, so that passing one to a kernel is caught.
const FIRST_NUMBER: u64 = 1 << 13;
/// An allocation starts halfway through its addresses, and with no more alignment than CUDA promises.
const ORIGIN: u64 = (1 << (OFFSET_BITS - 1)) + 256;

#[derive(Default)]
pub struct Memory {
    allocations: Vec<Option<Box<[UnsafeCell<u8>]>>>,
}

// SAFETY: through a shared reference, bytes are written only by the raw pointers that `span` gives to the blocks of
// one launch, which borrows the memory exclusively. Blocks that race on them would also race on a GPU.
unsafe impl Sync for Memory {}

/// The allocation that an address falls in or near.
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) host: *mut u8,
    pub(super) bytes: usize,
}

impl Memory {
    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let mut data = Vec::new();
        let fits = bytes <= (1 << OFFSET_BITS) - ORIGIN as usize;
        ensure!(fits && data.try_reserve_exact(bytes).is_ok(), OutOfMemory, "no room for {bytes} bytes");
        data.resize_with(bytes, || UnsafeCell::new(POISON));
        self.allocations.push(Some(data.into()));
        Ok(start_of(self.allocations.len() - 1))
    }

    pub fn free(&mut self, address: u64) -> Result {
        let index = index_of(address);
        let data = self.allocations.get_mut(index).filter(|_| address == start_of(index)).and_then(Option::take);
        data.map(drop).ok_or_else(|| error!(Invalid, "{address:#x} is not the start of a live allocation"))
    }

    pub fn bytes_mut(&mut self, address: u64, bytes: usize) -> Result<&mut [u8]> {
        let host = self.locate(address, bytes)?;
        // SAFETY: `locate` found all the bytes in one live allocation, and the memory is borrowed exclusively.
        Ok(unsafe { std::slice::from_raw_parts_mut(host, bytes) })
    }

    #[inline]
    pub(super) fn span(&self, address: u64) -> Option<Span> {
        let data = self.allocations.get(index_of(address))?.as_ref()?;
        Some(Span { address: start_of(index_of(address)), host: UnsafeCell::raw_get(data.as_ptr()), bytes: data.len() })
    }

    pub(super) fn locate(&self, address: u64, bytes: usize) -> Result<*mut u8> {
        let Some(span) = self.span(address) else { return Err(self.not_allocated(address)) };
        let offset = address.wrapping_sub(span.address) as usize;
        ensure!(
            offset <= span.bytes && bytes <= span.bytes - offset,
            Fault,
            "out of bounds: {bytes} bytes at offset {} of an allocation of {}",
            offset as isize,
            span.bytes
        );
        Ok(span.host.wrapping_add(offset))
    }

    fn not_allocated(&self, address: u64) -> Error {
        match self.allocations.get(index_of(address)) {
            Some(_) => error!(Fault, "use after free: the allocation at {address:#x} is gone"),
            None => error!(Fault, "{address:#x} is not an address in device memory"),
        }
    }
}

fn index_of(address: u64) -> usize {
    (address >> OFFSET_BITS).wrapping_sub(FIRST_NUMBER) as usize
}

fn start_of(index: usize) -> u64 {
    ((index as u64 + FIRST_NUMBER) << OFFSET_BITS) + ORIGIN
}
