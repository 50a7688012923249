//! Where device memory comes from: the stream-ordered pool for activations, and `cuMemAlloc` for weights.
//!
//! On a GPU that shares the CPU's memory, the pool may be limited to a third of that memory. Weights take most of a
//! run's memory, so they stay out of the pool.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::CUmemPool_attribute::{CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH};
use cudarc::driver::sys::CUmemoryPool;
use cudarc::driver::{CudaStream, result};

use super::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heap {
    /// Freed in stream order, without a wait.
    Pool,
    /// Freed after a wait.
    Plain,
}

pub(super) struct Allocator {
    stream: Arc<CudaStream>,
    plain_bytes: AtomicUsize,
    plain_peak: AtomicUsize,
}

pub(super) struct Allocation {
    pub(super) address: u64,
    bytes: usize,
    heap: Heap,
    allocator: Arc<Allocator>,
}

impl Allocator {
    pub(super) fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let allocator = Self { stream, plain_bytes: AtomicUsize::new(0), plain_peak: AtomicUsize::new(0) };
        if let Some(pool) = allocator.pool()? {
            // By default the pool returns freed memory at every wait, and each step would map it all again.
            let mut threshold = u64::MAX;
            // SAFETY: the pool is alive, and this attribute is a `u64`.
            unsafe {
                result::mem_pool::set_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut threshold).cast())
            }?;
        }
        Ok(allocator)
    }

    fn pool(&self) -> Result<Option<CUmemoryPool>> {
        let context = self.stream.context();
        // SAFETY: the context keeps its device alive.
        let pool = context.has_async_alloc().then(|| unsafe { result::device::get_mem_pool(context.cu_device()) });
        Ok(pool.transpose()?)
    }

    /// If memory runs out, releases the pool's freed memory and tries once more.
    pub(super) fn allocate(self: &Arc<Self>, heap: Heap, bytes: usize) -> Result<Allocation> {
        let heap = if self.stream.context().has_async_alloc() { heap } else { Heap::Plain };
        // SAFETY: the memory is unset, and is only ever read as plain data.
        let attempt = || unsafe {
            match heap {
                Heap::Pool => result::malloc_async(self.stream.cu_stream(), bytes),
                Heap::Plain => result::malloc_sync(bytes),
            }
        };
        let address = match attempt().map_err(Error::from) {
            Err(Error::OutOfMemory) => self.trim().and_then(|()| Ok(attempt()?))?,
            first => first?,
        };
        if heap == Heap::Plain {
            self.plain_peak.fetch_max(self.plain_bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        }
        Ok(Allocation { address, bytes, heap, allocator: self.clone() })
    }

    /// Waits, and gives the pool's freed memory back to the system.
    pub(super) fn trim(&self) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: the pool is alive.
        self.pool()?.map_or(Ok(()), |pool| Ok(unsafe { result::mem_pool::trim_to(pool, 0) }?))
    }

    /// The sum of the two heaps' peak sizes.
    pub(super) fn peak(&self) -> Result<usize> {
        let mut pooled = 0u64;
        if let Some(pool) = self.pool()? {
            // SAFETY: the pool is alive, and this attribute is a `u64`.
            unsafe {
                result::mem_pool::get_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, (&raw mut pooled).cast())
            }?;
        }
        Ok(pooled as usize + self.plain_peak.load(Relaxed))
    }
}

impl Drop for Allocation {
    /// Freeing fails only after a kernel's fault. The error is recorded, and the next call reports it.
    fn drop(&mut self) {
        let Allocator { stream, plain_bytes, .. } = &*self.allocator;
        let freed = match self.heap {
            Heap::Pool => stream.context().bind_to_thread().and_then(|()| {
                // SAFETY: the address is this allocation's, and the one stream orders the free after its uses.
                unsafe { result::free_async(self.address, stream.cu_stream()) }
            }),
            Heap::Plain => {
                plain_bytes.fetch_sub(self.bytes, Relaxed);
                // SAFETY: the address is this allocation's, and after the wait nothing uses it.
                stream.synchronize().and_then(|()| unsafe { result::free_sync(self.address) })
            }
        };
        stream.context().record_err(freed);
    }
}
