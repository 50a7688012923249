//! Reads weights for a device that keeps its own copy.
//!
//! Plain reads leave nothing mapped, so the page cache can then be dropped. Where CPU and GPU share their memory, the
//! model would otherwise be in it twice.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::unix::fs::FileExt;

use memmap2::Mmap;

use crate::tensors::Bytes;
use crate::{Checkpoint, Frozen, TensorSpec};

/// A mapped file that can also be read.
pub(crate) struct Shard {
    pub(crate) map: Mmap,
    pub(crate) file: File,
}

impl Deref for Shard {
    type Target = Mmap;

    fn deref(&self) -> &Mmap {
        &self.map
    }
}

impl Frozen {
    /// Whether each matrix is stored as [inputs, outputs].
    pub fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// Fills `out` with the bytes of the values or codes of [`Frozen::elements`], from `offset` on.
    pub fn read_stored(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        if let Bytes::Mapped(shard, range) = self.stored_bytes() {
            assert!(offset + out.len() <= range.len());
            return shard.file.read_exact_at(out, (range.start + offset) as u64);
        }
        out.copy_from_slice(&self.stored_bytes()[offset..][..out.len()]);
        Ok(())
    }
}

impl Checkpoint {
    /// Takes a tensor out of the page cache. It is read from the disk again if it is touched.
    pub fn drop_from_cache(&self, spec: &TensorSpec) {
        for tensor in self.parts(spec).iter().flat_map(|part| part.tensors.iter()) {
            if let bytes @ Bytes::Mapped(shard, range) = &tensor.bytes {
                bytes.release(0..range.len());
                drop_from_cache(&shard.file, range.start, range.len());
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn drop_from_cache(file: &File, start: usize, len: usize) {
    /// The kernel keeps a cached run that reaches outside the range, and a run may be this long.
    const RUN: usize = 2 << 20;
    let end = (start + len).next_multiple_of(RUN);
    let start = start / RUN * RUN;
    // A length of none would mean the rest of the file.
    let Some(len) = std::num::NonZero::new((end - start) as u64) else { return };
    // This is only advice: a failure costs memory, not correctness.
    rustix::fs::fadvise(file, start as u64, Some(len), rustix::fs::Advice::DontNeed).ok();
}

#[cfg(not(target_os = "linux"))]
fn drop_from_cache(_: &File, _: usize, _: usize) {}
