//! A tensor's bytes, mapped from its file or copied into memory.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use memmap2::{Advice, Mmap, UncheckedAdvice};

/// A fast disk needs several reads at a time. Each takes at least this many bytes.
const READS_IN_FLIGHT: usize = 8;
const SMALLEST_READ: usize = 4 << 20;

pub(crate) struct MappedFile {
    pub(super) map: Mmap,
    file: File,
}

impl MappedFile {
    pub(super) fn open(path: &Path) -> io::Result<Arc<Self>> {
        let file = File::open(path)?;
        // SAFETY: vlft never writes to a file in place. As for any loader that maps, no other program may do so either.
        Ok(Arc::new(Self { map: unsafe { Mmap::map(&file) }?, file }))
    }
}

#[derive(Clone)]
pub(crate) enum Bytes {
    Mapped(Arc<MappedFile>, Range<usize>),
    /// Held as `f32` for its alignment, with its length in bytes.
    Owned(Arc<Vec<f32>>, usize),
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(file, range) => &file.map[range.clone()],
            Self::Owned(words, len) => &bytemuck::cast_slice(words)[..*len],
        }
    }
}

impl Bytes {
    /// `len` zeros, which `fill` writes to.
    pub(crate) fn filled(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut words = vec![0f32; len.div_ceil(size_of::<f32>())];
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..len])?;
        Ok(Self::Owned(words.into(), len))
    }

    /// These bytes aligned to `size`, copied if need be: safetensors does not guarantee alignment.
    pub(crate) fn aligned(&self, size: usize) -> Self {
        if self.as_ptr().addr().is_multiple_of(size) {
            return self.clone();
        }
        let copy = Self::Owned(bytemuck::pod_collect_to_vec::<u8, f32>(self).into(), self.len());
        self.release(0..self.len());
        copy
    }

    /// Copies from `offset` on with a plain read. That maps no pages, so they can leave the page cache afterwards.
    pub(crate) fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let wanted = &self[offset..][..out.len()];
        match self {
            Self::Mapped(mapped, range) => mapped.file.read_exact_at(out, (range.start + offset) as u64)?,
            Self::Owned(..) => out.copy_from_slice(wanted),
        }
        Ok(())
    }

    /// Reads `part` ahead in one go, which is faster than a page fault for each page. Older kernels ignore this.
    pub(crate) fn populate(&self, part: Range<usize>) {
        let Self::Mapped(file, range) = self else { return };
        let read = |piece: Range<usize>| {
            _ = file.map.advise_range(Advice::PopulateRead, range.start + piece.start, piece.len())
        };
        let piece_len = part.len().div_ceil(READS_IN_FLIGHT).max(SMALLEST_READ);
        let mut pieces = part.clone().step_by(piece_len).map(|start| start..part.end.min(start + piece_len));
        // These threads only wait for the disk, so they stay out of the pool that computes.
        std::thread::scope(|scope| {
            let first = pieces.next();
            pieces.for_each(|piece| _ = scope.spawn(move || read(piece)));
            first.into_iter().for_each(read);
        });
    }

    /// Takes `part` out of this process's resident memory. It is read from the file again if it is touched.
    pub(crate) fn release(&self, part: Range<usize>) {
        if let Self::Mapped(file, range) = self {
            let start = range.start + part.start;
            // SAFETY: the mapping is read-only and backed by its file, so dropped pages come back unchanged.
            // This is only advice: a failure costs memory, not correctness.
            unsafe { file.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, part.len()) }.ok();
        }
    }

    /// Takes the bytes out of the kernel's page cache too.
    pub(crate) fn drop_from_cache(&self) {
        self.release(0..self.len());
        #[cfg(target_os = "linux")]
        if let Self::Mapped(mapped, range) = self {
            // The kernel caches a file in pieces of up to this size, and keeps any that reaches outside the range.
            const FOLIO: usize = 2 << 20;
            let start = range.start / FOLIO * FOLIO;
            // To `fadvise`, no length means the rest of the file.
            let Some(len) = std::num::NonZero::new((range.end.next_multiple_of(FOLIO) - start) as u64) else { return };
            rustix::fs::fadvise(&mapped.file, start as u64, Some(len), rustix::fs::Advice::DontNeed).ok();
        }
    }
}
