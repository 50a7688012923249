//! A model's safetensors files, mapped into memory.
#![allow(unsafe_code)]

pub(crate) mod file;

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use half::f16;
use memmap2::{Advice, Mmap, UncheckedAdvice};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};

use crate::staged::Shard;

/// One tensor as it lies in a shard.
#[derive(Clone)]
pub struct StoredTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// The file's name.
    pub shard: Arc<str>,
    pub(crate) bytes: Bytes,
}

impl StoredTensor {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.elements() * self.dtype.bitsize() / 8
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Otherwise only its shard's header has been fetched.
    pub(crate) fn is_here(&self) -> bool {
        matches!(self.bytes, Bytes::Mapped(..))
    }

    pub(crate) fn is_real(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
    }

    /// Whether nothing that is here tells the two apart.
    pub(crate) fn may_equal(&self, other: &Self) -> bool {
        let same_bytes = || !(self.is_here() && other.is_here()) || self.bytes() == other.bytes();
        (self.dtype, &self.shape) == (other.dtype, &other.shape) && same_bytes()
    }

    /// The `at`-th number of a real tensor.
    #[inline]
    pub(crate) fn real(&self, at: usize) -> f32 {
        let mut value = [0.0];
        self.read_reals(at, &mut value);
        value[0]
    }

    /// The numbers of a real tensor from `first` on, wherever they are aligned.
    #[inline(always)]
    pub(crate) fn read_reals(&self, first: usize, out: &mut [f32]) {
        #[inline(always)]
        fn read<const N: usize>(bytes: &[u8], first: usize, out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
            let stored = &bytes.as_chunks().0[first..][..out.len()];
            out.iter_mut().zip(stored).for_each(|(out, &bytes)| *out = value(bytes));
        }
        match self.dtype {
            Dtype::BF16 => read(&self.bytes, first, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Dtype::F16 => read(&self.bytes, first, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => read(&self.bytes, first, out, f32::from_le_bytes),
        }
    }

    /// The `at`-th number of a tensor of `i32` or `i64`.
    pub(crate) fn integer(&self, at: usize) -> i64 {
        match self.dtype {
            Dtype::I64 => i64::from_le_bytes(self.bytes.as_chunks().0[at]),
            _ => i32::from_le_bytes(self.bytes.as_chunks().0[at]).into(),
        }
    }
}

/// A run of a mapped file, or a copy in memory.
#[derive(Clone)]
pub(crate) enum Bytes {
    Mapped(Arc<Shard>, Range<usize>),
    /// Held as `f32` for its alignment, with its length in bytes.
    Owned(Arc<Vec<f32>>, usize),
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map, range) => &map[range.clone()],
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

    /// These bytes at an address that suits elements of `size` bytes. The format does not promise that.
    pub(crate) fn aligned(&self, size: usize) -> Self {
        if self.as_ptr().addr().is_multiple_of(size) {
            return self.clone();
        }
        let mut words = vec![0f32; self.len().div_ceil(size_of::<f32>())];
        bytemuck::cast_slice_mut(&mut words)[..self.len()].copy_from_slice(self);
        self.release(0..self.len());
        Self::Owned(words.into(), self.len())
    }

    /// Reads `part` from the file at the disk's speed. Where the kernel cannot, it is read when it is touched.
    pub(crate) fn populate(&self, part: Range<usize>) {
        if let Self::Mapped(map, range) = self {
            map.advise_range(Advice::PopulateRead, range.start + part.start, part.len()).ok();
        }
    }

    /// Takes `part` out of this process's resident memory. It is read from the file again if it is touched.
    pub(crate) fn release(&self, part: Range<usize>) {
        if let Self::Mapped(map, range) = self {
            // SAFETY: the mapping is read-only and backed by its file, so dropped pages come back unchanged.
            // It is only advice: a failure costs memory, not correctness.
            unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start + part.start, part.len()) }.ok();
        }
    }
}

/// The error of a shard that is not there at all.
#[derive(Debug)]
pub(crate) struct Absent;

impl fmt::Display for Absent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("there is no such file")
    }
}

impl std::error::Error for Absent {}

/// The tensors of a shard that is not here, without their bytes. `start_of(len)` gives its first bytes.
pub(crate) fn preview(path: &Path, start_of: impl Fn(u64) -> Result<Vec<u8>>) -> Result<Vec<StoredTensor>> {
    const FIRST_GUESS: u64 = 1 << 18;
    /// The format's own limit.
    const LARGEST_HEADER: u64 = 100_000_000;
    let mut start = start_of(FIRST_GUESS)?;
    let len = start.first_chunk().map(|len| u64::from_le_bytes(*len)).filter(|&len| len <= LARGEST_HEADER);
    let end = 8 + len.context("this is not a safetensors file")?;
    if end > FIRST_GUESS {
        start = start_of(end)?;
    }
    let header: Metadata = serde_json::from_slice(start.get(8..end as usize).context("the file is cut short")?)?;
    Ok(tensors(path, &header, |_| Bytes::Owned(Arc::default(), 0)))
}

pub(crate) fn open(path: &Path) -> Result<Vec<StoredTensor>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Absent.into()),
        file => file.context("cannot open the weights")?,
    };
    // SAFETY: nothing here writes to the file. As for any loader that maps, it must not change during a run.
    let map = Arc::new(Shard { map: unsafe { Mmap::map(&file) }?, file });
    ensure!(!crate::files::is_lfs_pointer(&map), "this is a Git LFS pointer; run `git lfs pull`");
    let (header_bytes, header) =
        SafeTensors::read_metadata(&map).context("the file is cut short (truncated) or damaged; download it again")?;
    let start = size_of::<u64>() + header_bytes;
    Ok(tensors(path, &header, |(first, end)| Bytes::Mapped(map.clone(), start + first..start + end)))
}

fn tensors(path: &Path, header: &Metadata, bytes: impl Fn((usize, usize)) -> Bytes) -> Vec<StoredTensor> {
    let shard: Arc<str> = path.file_name().unwrap_or_default().to_string_lossy().into();
    let tensors = header.tensors().into_iter().map(|(name, info)| StoredTensor {
        name,
        dtype: info.dtype,
        shape: info.shape.clone(),
        shard: shard.clone(),
        bytes: bytes(info.data_offsets),
    });
    tensors.collect()
}
