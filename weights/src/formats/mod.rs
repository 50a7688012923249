//! A reader for each weight format: it finds the tensors that belong together, and checks their types and shapes.

mod bitsandbytes;
mod compressed_tensors;
mod config;
mod fp8;
mod mlx;
mod nvfp4;
mod qweight;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use serde_json::Value;
use vlft_kernels::format::affine::Coding;

use crate::weight::Encoding;
use crate::{Format, Layout, LogicalWeight, StoredTensor};

trait Reader {
    /// If the tensor `name` marks a weight of this format, takes all of that weight's tensors out of `pool`.
    fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>>;
}

/// A model's quantization as its config gives it, and the readers for its weights.
pub struct Quantizer {
    /// Such as "gptq int4, groups of 128". None, if the config names no quantization.
    pub description: Option<String>,
    /// The layout of most of the decoder's matrices.
    pub layout: Option<Layout>,
    readers: Vec<Box<dyn Reader>>,
}

impl Quantizer {
    fn new(description: String, layout: Layout, readers: Vec<Box<dyn Reader>>) -> Self {
        Self { description: Some(description), layout: Some(layout), readers }
    }

    /// For integer codes with a scale for each `group` of columns, or without a `group` for each row.
    fn of_integers(name: &str, bits: usize, group: Option<usize>, readers: Vec<Box<dyn Reader>>) -> Self {
        let groups = group.map_or("a scale for each row".into(), |size| format!("groups of {size}"));
        let group = group.unwrap_or(usize::MAX);
        let layout = Layout::Integers { bits, group, coding: Coding::ZeroPoint, shuffled: false };
        Self::new(format!("{name} int{bits}, {groups}"), layout, readers)
    }

    /// Offers the tensor `name` to each reader in turn.
    pub(crate) fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>> {
        self.readers.iter().find_map(|reader| reader.claim(name, pool).transpose()).transpose()
    }
}

/// The tensors that no reader has claimed yet.
pub(crate) struct Pool(pub(crate) BTreeMap<String, StoredTensor>);

impl Pool {
    fn has(&self, name: &str, dtype: Dtype) -> bool {
        self.0.get(name).is_some_and(|tensor| tensor.dtype == dtype)
    }

    fn take(&mut self, name: &str) -> Option<StoredTensor> {
        self.0.remove(name)
    }

    /// Takes the tensor `name`, without which the weight `owner` cannot be read.
    fn require(&mut self, name: &str, owner: &str) -> Result<StoredTensor> {
        self.take(name).with_context(|| format!("{owner} has no {name}"))
    }
}

/// A float tensor as an unquantized weight.
pub(crate) fn plain(tensor: StoredTensor) -> LogicalWeight {
    let layout = match tensor.dtype {
        Dtype::BF16 => Layout::Bf16,
        Dtype::F16 => Layout::F16,
        _ => Layout::F32,
    };
    let (shape, encoding) = match tensor.shape[..] {
        // MLX stores [outputs, kernel..., 3 colours]. No patch is three pixels wide, so the two orders cannot be
        // confused.
        [outputs, side, .., _, 3] if side != 3 && tensor.name.contains("patch_embed") => {
            ([&[outputs, 3], &tensor.shape[1..tensor.shape.len() - 1]].concat(), Encoding::ChannelsLast)
        }
        // MLX stores a depthwise convolution as [channels, taps, 1].
        [channels, taps, 1] if taps > 1 && tensor.name.ends_with("conv1d.weight") => {
            (vec![channels, 1, taps], Encoding::ChannelsLast)
        }
        _ => (tensor.shape.clone(), Encoding::Plain),
    };
    let format = Format { packing: None, layout };
    LogicalWeight { name: tensor.name.clone(), shape, format, tensors: [tensor].into(), encoding }
}

/// Whether a tensor looks like the codes or the scales of a quantized weight.
pub(crate) fn is_part_of_quantized(tensor: &StoredTensor) -> bool {
    const SUFFIXES: [&str; 9] =
        ["_scale_inv", "weight_scale", "_quant_scale", "qweight", "qzeros", "_packed", "absmax", ".scales", ".biases"];
    let is_codes = tensor.dtype.bitsize() <= 8 && tensor.dtype != Dtype::BOOL || tensor.name.ends_with(".weight");
    is_codes && !tensor.is_float() || SUFFIXES.iter().any(|suffix| tensor.name.ends_with(suffix))
}

/// A size in a config, where 0 and -1 mean that there is none.
fn size(value: &Value) -> Option<usize> {
    value.as_u64().and_then(|size| usize::try_from(size).ok()).filter(|&size| size > 0)
}

/// Refuses a setting by name, unless it is absent or one of `known`.
fn check_setting(method: &str, settings: &Value, key: &str, known: &[&str]) -> Result<()> {
    let value = &settings[key];
    let is_known =
        value.as_str().map_or(value.is_null(), |given| known.iter().any(|name| name.eq_ignore_ascii_case(given)));
    ensure!(is_known, "vlft does not read {method} with {key} = {value}");
    Ok(())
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

fn check_float(tensor: &StoredTensor) -> Result<()> {
    check_type(tensor, &[Dtype::F32, Dtype::BF16, Dtype::F16])
}

fn check_bits(name: &str, bits: usize) -> Result<()> {
    ensure!(matches!(bits, 4 | 8), "{name} has {bits} bits a weight, and vlft reads only 4 and 8");
    Ok(())
}

/// The last dimension of a matrix or a stack of them, and those before it.
fn split_shape(tensor: &StoredTensor) -> Result<(usize, &[usize])> {
    let is_matrix = matches!(tensor.shape.len(), 2 | 3) && !tensor.shape.contains(&0);
    ensure!(is_matrix, "{} has the shape {:?}, which is not a matrix", tensor.name, tensor.shape);
    Ok((tensor.shape[tensor.shape.len() - 1], &tensor.shape[..tensor.shape.len() - 1]))
}

/// The size of the `count` groups that cover `len` columns. The last group may be short, so several sizes can fit. A
/// size that the config announces comes first, then a power of two, which a layer's override will be.
fn group_size(len: usize, count: usize, announced: &[usize]) -> Option<usize> {
    let even = len.div_ceil(count.max(1));
    let sizes = announced.iter().copied().chain([even.next_power_of_two(), even]);
    sizes.filter(|&size| size > 0).find(|&size| len.div_ceil(size) == count).map(|size| size.min(len))
}

fn zero_point_coding(scales: &StoredTensor) -> Coding {
    if scales.dtype == Dtype::F32 { Coding::WideZeroPoint } else { Coding::ZeroPoint }
}
