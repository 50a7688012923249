//! Each format's reader: it finds the tensors that belong together, checks their shapes, and says what they mean.

mod bitsandbytes;
mod compressed_tensors;
mod config;
mod fp8;
mod mlx;
mod nvfp4;
mod qweight;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use vlft_kernels::format::affine::{Coding, Line};

pub use config::Quantizer;

use crate::{Format, Layout, LogicalWeight, StoredTensor};

pub(crate) trait Reader {
    /// If the tensor `name` marks a weight of this format, takes all of that weight's tensors out of `pool`.
    fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>>;
}

/// What a weight's first tensor holds, with all else that decoding it needs.
#[derive(Clone)]
pub(crate) enum Encoding {
    Plain,
    /// Plain numbers of a convolution, as MLX orders them.
    ChannelsLast,
    Fp8(Arc<fp8::Scales>),
    Nf4(Arc<bitsandbytes::Scales>),
    Nvfp4(Arc<nvfp4::Scales>),
    Integers(Arc<dyn Integers>),
}

/// Unsigned codes, in groups of columns. Rows count on through a stack's matrices.
pub(crate) trait Integers: Send + Sync {
    /// Writes the codes of `rows`, low bits first, to rows of zeros that are `pitch` bytes long.
    fn codes(&self, rows: Range<usize>, out: &mut [u8], pitch: usize);

    fn line(&self, row: usize, group: usize) -> Line;

    /// Each column's group, where the file has that.
    fn group_index(&self) -> Option<&StoredTensor> {
        None
    }
}

/// The tensors that no weight has claimed yet.
pub(crate) struct Pool(pub(crate) BTreeMap<String, StoredTensor>);

impl Pool {
    fn has(&self, name: &str, dtype: Dtype) -> bool {
        self.0.get(name).is_some_and(|tensor| tensor.dtype == dtype)
    }

    fn take(&mut self, name: &str) -> Option<StoredTensor> {
        self.0.remove(name)
    }

    /// A tensor without which `owner` cannot be read.
    fn require(&mut self, name: &str, owner: &str) -> Result<StoredTensor> {
        self.take(name).with_context(|| format!("{owner} has no {name}"))
    }
}

/// `tensor`, which is real, as a weight of its own.
pub(crate) fn plain(tensor: StoredTensor) -> LogicalWeight {
    let layout = match tensor.dtype {
        Dtype::BF16 => Layout::Bf16,
        Dtype::F16 => Layout::F16,
        _ => Layout::F32,
    };
    let (shape, encoding) = match tensor.shape[..] {
        // MLX's [outputs, kernel..., colours]. No tower has a kernel of three.
        [outputs, side, .., _, 3] if side != 3 && tensor.name.contains("patch_embed") => {
            ([&[outputs, 3], &tensor.shape[1..tensor.shape.len() - 1]].concat(), Encoding::ChannelsLast)
        }
        // MLX's [channels, taps, 1], where each channel is convolved with itself.
        [channels, taps, 1] if taps > 1 && tensor.name.ends_with("conv1d.weight") => {
            (vec![channels, 1, taps], Encoding::ChannelsLast)
        }
        _ => (tensor.shape.clone(), Encoding::Plain),
    };
    let format = Format { packing: None, layout };
    LogicalWeight { name: tensor.name.clone(), shape, format, tensors: [tensor].into(), encoding }
}

/// Whether a tensor means nothing without others.
pub(crate) fn is_part_of_quantized(tensor: &StoredTensor) -> bool {
    const ENDS: [&str; 9] =
        ["_scale_inv", "weight_scale", "_quant_scale", "qweight", "qzeros", "_packed", "absmax", ".scales", ".biases"];
    let is_codes = tensor.dtype.bitsize() <= 8 && tensor.dtype != Dtype::BOOL || tensor.name.ends_with(".weight");
    is_codes && !tensor.is_real() || ENDS.iter().any(|end| tensor.name.ends_with(end))
}

/// For codes that are stored as the kernels take them, in rows of `len` bytes.
pub(crate) fn copy_rows(codes: &StoredTensor, len: usize, rows: Range<usize>, out: &mut [u8], pitch: usize) {
    let stored = codes.bytes()[rows.start * len..rows.end * len].chunks_exact(len);
    out.chunks_exact_mut(pitch).zip(stored).for_each(|(out, row)| out[..len].copy_from_slice(row));
}

fn check_shape(tensor: &StoredTensor, shape: &[usize]) -> Result<()> {
    ensure!(tensor.shape == shape, "{} has the shape {:?} and not {shape:?}", tensor.name, tensor.shape);
    Ok(())
}

fn check_type(tensor: &StoredTensor, dtypes: &[Dtype]) -> Result<()> {
    let StoredTensor { name, dtype, .. } = tensor;
    ensure!(dtypes.contains(dtype), "{name} has the type {dtype:?}, which vlft does not read there");
    Ok(())
}

fn check_real(tensor: &StoredTensor) -> Result<()> {
    check_type(tensor, &[Dtype::F32, Dtype::BF16, Dtype::F16])
}

fn check_bits(name: &str, bits: usize) -> Result<()> {
    ensure!(matches!(bits, 4 | 8), "{name} has {bits} bits a weight, and vlft reads only 4 and 8");
    Ok(())
}

/// The last dimension of a matrix or a stack of them, and those before it.
fn split_shape(tensor: &StoredTensor) -> Result<(usize, &[usize])> {
    let is_matrix = matches!(tensor.shape.len(), 2 | 3) && !tensor.shape.contains(&0);
    ensure!(is_matrix, "{} has the shape {:?}, which is no matrix", tensor.name, tensor.shape);
    Ok((tensor.shape[tensor.shape.len() - 1], &tensor.shape[..tensor.shape.len() - 1]))
}

/// The size of the `count` groups that cover `len` columns. The last may be short, so the count alone leaves a
/// choice: the config's size if it fits, then a power of two, as a single layer's own size will be.
fn group_size(len: usize, count: usize, announced: &[usize]) -> Option<usize> {
    let even = len.div_ceil(count.max(1));
    let sizes = announced.iter().copied().chain([even.next_power_of_two(), even]);
    sizes.filter(|&size| size > 0).find(|&size| len.div_ceil(size) == count).map(|size| size.min(len))
}

fn zero_point_coding(scales: &StoredTensor) -> Coding {
    if scales.dtype == Dtype::F32 { Coding::WideZeroPoint } else { Coding::ZeroPoint }
}
