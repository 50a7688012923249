//! Safetensors files: their headers, and the tensors as they lie in them.

mod bytes;
mod file;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};

use crate::files;
pub(crate) use bytes::Bytes;
use bytes::MappedFile;
pub use file::{Array, TensorFile};
pub(crate) use file::{Declaration, TensorWriter};

/// A file starts with its header's length, in this many bytes.
const LENGTH_BYTES: usize = size_of::<u64>();

/// One tensor as it lies in a file.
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

    /// False while the file is on the hub, and only its header has been fetched.
    pub(crate) fn is_here(&self) -> bool {
        matches!(self.bytes, Bytes::Mapped(..))
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
    }

    /// Compares types and shapes, and also the bytes if both tensors are on the disk.
    pub(crate) fn may_equal(&self, other: &Self) -> bool {
        let same_bytes = || !(self.is_here() && other.is_here()) || self.bytes() == other.bytes();
        (self.dtype, &self.shape) == (other.dtype, &other.shape) && same_bytes()
    }

    /// The `at`-th number of a float tensor.
    #[inline]
    pub(crate) fn float(&self, at: usize) -> f32 {
        let mut value = [0.0];
        self.read_floats(at, &mut value);
        value[0]
    }

    /// The numbers of a float tensor from `first` on. Its bytes need not be aligned.
    #[inline(always)]
    pub(crate) fn read_floats(&self, first: usize, out: &mut [f32]) {
        #[inline(always)]
        fn read<const N: usize>(bytes: &[u8], first: usize, out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
            let stored = &bytes.as_chunks().0[first..][..out.len()];
            out.iter_mut().zip(stored).for_each(|(out, &bytes)| *out = value(bytes));
        }
        match self.dtype {
            Dtype::BF16 => read(&self.bytes, first, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Dtype::F16 => read(&self.bytes, first, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::F64 => read(&self.bytes, first, out, |bytes| f64::from_le_bytes(bytes) as f32),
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

/// A file whose header has been read. Asking for a tensor that it lacks is a bug, and panics.
pub(crate) struct SafetensorsFile {
    pub(crate) path: PathBuf,
    /// The header's free-form strings.
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
}

impl SafetensorsFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let file = MappedFile::open(path).with_context(|| format!("cannot read {shown}"))?;
        ensure!(!files::is_lfs_pointer(&file.map), "{shown} is a Git LFS pointer; run `git lfs pull`");
        let (header_len, header) = SafeTensors::read_metadata(&file.map).with_context(|| damaged(path))?;
        let data_start = LENGTH_BYTES + header_len;
        Ok(Self::new(path, &header, |(start, end)| Bytes::Mapped(file.clone(), data_start + start..data_start + end)))
    }

    /// A file that is still on the hub, so its tensors have no bytes. `start_of(len)` fetches its first `len` bytes.
    pub(crate) fn preview(path: &Path, start_of: impl Fn(u64) -> Result<Vec<u8>>) -> Result<Self> {
        const FIRST_GUESS: u64 = 1 << 18;
        /// The limit that safetensors sets.
        const LARGEST_HEADER: u64 = 100_000_000;
        let mut start = start_of(FIRST_GUESS)?;
        let len = start.first_chunk().map(|len| u64::from_le_bytes(*len)).filter(|&len| len <= LARGEST_HEADER);
        let end = LENGTH_BYTES as u64 + len.with_context(|| damaged(path))?;
        if end > FIRST_GUESS {
            start = start_of(end)?;
        }
        // `read_metadata` would need the whole file.
        let header = serde_json::from_slice(start.get(LENGTH_BYTES..end as usize).unwrap_or_default());
        Ok(Self::new(path, &header.with_context(|| damaged(path))?, |_| Bytes::Owned(Arc::default(), 0)))
    }

    fn new(path: &Path, header: &Metadata, bytes_at: impl Fn((usize, usize)) -> Bytes) -> Self {
        let shard: Arc<str> = path.file_name().unwrap_or_default().to_string_lossy().into();
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let bytes = bytes_at(info.data_offsets);
            let shape = info.shape.clone();
            (name.clone(), StoredTensor { name, dtype: info.dtype, shape, shard: shard.clone(), bytes })
        });
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Self { path: path.to_owned(), metadata, tensors: tensors.collect() }
    }

    pub(crate) fn shape(&self, name: &str) -> &[usize] {
        &self.tensors[name].shape
    }

    pub(crate) fn values(&self, name: &str) -> Result<Vec<f32>> {
        self.values_in(name, 0..self.tensors[name].elements())
    }

    /// Some elements of a tensor, as `f32`. Their bytes do not stay resident.
    pub(crate) fn values_in(&self, name: &str, elements: Range<usize>) -> Result<Vec<f32>> {
        let tensor = &self.tensors[name];
        let size = tensor.dtype.bitsize() / 8;
        let part = elements.start * size..elements.end * size;
        let mut values = vec![0.0; elements.len()];
        tensor.bytes.populate(part.clone());
        match tensor.dtype {
            // A LoRA's `.alpha` has whatever type the number had in the program that trained it.
            Dtype::I64 | Dtype::I32 if tensor.shape.is_empty() => values[0] = tensor.integer(0) as f32,
            Dtype::F32 | Dtype::BF16 | Dtype::F16 | Dtype::F64 => tensor.read_floats(elements.start, &mut values),
            other => bail!("{}: {name} has the type {other:?}; save it as f32, bf16 or f16", self.path.display()),
        }
        tensor.bytes.release(part);
        Ok(values)
    }
}

fn damaged(path: &Path) -> String {
    format!("{} is cut short (truncated), or is not a safetensors file; download or save it again", path.display())
}
