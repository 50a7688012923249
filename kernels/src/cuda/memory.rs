//! Device memory: allocating, clearing and copying it.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;
use half::bf16;

use super::allocation::{Allocation, Heap};
use super::context::Device;
use super::{Cost, Gpu, Result, View, ViewMut, lock};
use crate::Dtype;

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The GPU shares the CPU's memory. The driver then counts the page cache as used, and `free` is far too low.
    pub is_unified: bool,
    pub total: usize,
    pub free: usize,
    /// The most that this process's allocations have taken, without the context.
    pub peak: usize,
}

/// Owned values on the device. They are freed after all queued work, so dropping them after a launch is safe.
pub struct Buffer<T = f32> {
    /// None in a dry run, and where there are no values.
    _bytes: Option<Allocation>,
    address: u64,
    len: usize,
    in_bf16: bool,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    pub fn view(&self) -> View<'_, T> {
        self.whole().into()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.whole()
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    fn whole(&self) -> ViewMut<'_, T> {
        // SAFETY: the view borrows the buffer, which owns these values.
        unsafe { ViewMut::from_raw(self.address(), self.len, self.in_bf16) }
    }

    /// See [`ViewMut::blank`].
    pub fn blank(&mut self) -> ViewMut<'_, T> {
        self.view_mut().blank()
    }
}

impl Gpu {
    /// An uninitialized buffer.
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.allocate_on(Heap::Pool, len)
    }

    pub(super) fn allocate_on<T: Pod>(&self, heap: Heap, len: usize) -> Result<Buffer<T>> {
        let allocate =
            |device: &Device| device.call("an allocation", || device.allocator.allocate(heap, len * size_of::<T>()));
        let bytes = self.device.as_ref().filter(|_| len > 0).map(allocate).transpose()?;
        // In a dry run too, each buffer has addresses of its own, by which a launch's shared inputs are counted once.
        let made_up = || self.next_address.fetch_add((len * size_of::<T>()).next_multiple_of(256) as u64, Relaxed);
        let address = bytes.as_ref().map_or_else(made_up, |bytes| bytes.address);
        Ok(Buffer { _bytes: bytes, address, len, in_bf16: false, element: PhantomData })
    }

    /// A buffer for activations that are stored as `dtype`.
    pub fn allocate_in(&self, dtype: Dtype, len: usize) -> Result<Buffer> {
        if dtype == Dtype::F32 {
            return self.allocate(len);
        }
        let Buffer { _bytes, address, .. } = self.allocate::<u16>(len)?;
        Ok(Buffer { _bytes, address, len, in_bf16: true, element: PhantomData })
    }

    pub fn clear<T: Pod>(&self, out: ViewMut<T>) -> Result<()> {
        let bytes = out.view().bytes();
        self.transfer("clear", bytes, |device| {
            // SAFETY: the view borrows these bytes.
            Ok(unsafe { result::memset_d8_async(out.address, 0, bytes, device.stream.cu_stream()) }?)
        })
    }

    pub fn copy<T: Pod>(&self, x: View<T>, out: ViewMut<T>) -> Result<()> {
        assert!(x.len == out.len && x.in_bf16 == out.in_bf16);
        self.transfer("copy", 2 * x.bytes(), |device| {
            // SAFETY: each view borrows this many bytes.
            Ok(unsafe { result::memcpy_dtod_async(out.address, x.address, x.bytes(), device.stream.cu_stream()) }?)
        })
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.upload_to(Heap::Pool, values)
    }

    pub(super) fn upload_to<T: Pod>(&self, heap: Heap, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.allocate_on(heap, values.len())?;
        self.write(values, buffer.view_mut())?;
        Ok(buffer)
    }

    pub fn write<T: Pod>(&self, values: &[T], out: ViewMut<T>) -> Result<()> {
        assert!(values.len() == out.len && !out.in_bf16);
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.fill(out, |offset, piece| {
            piece.copy_from_slice(&bytes[offset..][..piece.len()]);
            Ok(())
        })
    }

    /// Uploads to `out` a piece at a time. `read(offset, piece)` fills each piece.
    pub(super) fn fill<T>(
        &self,
        out: ViewMut<T>,
        read: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync,
    ) -> Result<()> {
        let bytes = out.view().bytes();
        // SAFETY: the view borrows these bytes.
        self.transfer("upload", bytes, |device| unsafe { lock(&device.staging).send(out.address, bytes, read) })
    }

    /// `None` in a dry run.
    pub fn memory(&self) -> Result<Option<Memory>> {
        let Some(device) = &self.device else { return Ok(None) };
        device.call("a query of its memory", || {
            let (free, total) = result::mem_get_info()?;
            let is_unified = device.stream.context().attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
            Ok(Some(Memory { is_unified, total, free, peak: device.allocator.peak()? }))
        })
    }

    /// Waits, and gives all freed memory back to the system.
    pub fn trim(&self) -> Result<()> {
        self.device.as_ref().map_or(Ok(()), |device| device.call("a wait", || device.allocator.trim()))
    }

    pub fn download<T: Pod>(&self, x: View<T>) -> Result<Vec<T>> {
        self.download_all(&[x])
    }

    /// Copies `views` to the host, end to end, and waits once for all that has been queued. Every download goes through
    /// here, because on a GPU that can address the host's memory, a copy need not have arrived when its call returns.
    pub fn download_all<T: Pod>(&self, views: &[View<T>]) -> Result<Vec<T>> {
        assert!(views.iter().all(|x| !x.in_bf16));
        let mut values = vec![T::zeroed(); views.iter().map(|x| x.len).sum()];
        self.transfer("download", size_of_val(&values[..]), |device| {
            let mut rest = &mut values[..];
            let queued = views.iter().try_for_each(|x| {
                let part = rest.split_off_mut(..x.len).unwrap_or_default();
                // SAFETY: both sides have `x.len` values, and `values` outlives the wait.
                unsafe { result::memcpy_dtoh_async(part, x.address, device.stream.cu_stream()) }
            });
            device.wait()?;
            Ok(queued?)
        })?;
        Ok(values)
    }

    /// [`Gpu::download`] for values that may be stored in bf16.
    pub fn download_reals(&self, x: View) -> Result<Vec<f32>> {
        if !x.in_bf16 {
            return self.download(x);
        }
        Ok(self.download(x.bf16_bits())?.into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect())
    }

    /// Zeroes an output if it is blank, for a kernel that adds to only a part of it.
    pub(super) fn cleared_if_blank<'a>(&self, mut out: ViewMut<'a>) -> Result<ViewMut<'a>> {
        if std::mem::take(&mut out.blank) {
            self.clear(out.reborrow())?;
        }
        Ok(out)
    }

    fn transfer(&self, name: &str, bytes: usize, work: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.dispatch(name, [0; 3], Cost::once(0, bytes), work) }
    }
}
