//! The checkpoint that an adapter is merged into, with every matrix read as [outputs, inputs].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::companions::CONFIG;
use crate::export::encode::{Encoding, Float};
use crate::export::transposed;
use crate::names::{self, DOWN, GATE_UP};
use crate::tensors::file::Declaration;
use crate::{Catalog, Layout, LogicalWeight, Place, StoredTensor, files};

pub(super) struct Base {
    pub(super) config: Value,
    pub(super) for_mlx: bool,
    pub(super) weights: Vec<Weight>,
}

/// A weight as it will be written: under this name, in this shape, to this shard.
pub(super) struct Weight {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) shard: Arc<str>,
    /// A stack of experts whose shape is [experts, inputs, outputs].
    pub(super) is_transposed: bool,
    /// How it is stored, if vlft can write that.
    pub(super) encoding: Option<Encoding>,
    /// It is in four bits, or a part of the same stack of experts is.
    has_four_bits: bool,
    origin: Origin,
}

enum Origin {
    Stored(LogicalWeight),
    /// The experts' own matrices, all of one shape, in the order of the stack's rows.
    Experts(Vec<LogicalWeight>),
    /// It has a meaning only beside the quantized weights.
    ActivationScale(StoredTensor),
    /// Such as position ids.
    Other(StoredTensor),
}

impl Base {
    pub(super) fn new(catalog: &Catalog) -> Result<Self> {
        let stack = |weight: &LogicalWeight| Place::of(&names::common(&weight.name)).name;
        let narrow = BTreeSet::from_iter(
            catalog.weights.values().filter(|weight| weight.format.layout.is_four_bit()).map(stack),
        );
        let stored = |weight: &LogicalWeight| Weight {
            has_four_bits: narrow.contains(&stack(weight)),
            ..Weight::stored(weight)
        };
        let beside = |tensor: &StoredTensor, origin: fn(_) -> _| Weight::new(tensor, None, origin(tensor.clone()));
        let weights = catalog.weights.values().map(stored);
        let scales = catalog.activation_scales.iter().map(|tensor| beside(tensor, Origin::ActivationScale));
        let others = catalog.others.iter().map(|tensor| beside(tensor, Origin::Other));
        let weights = weights.chain(scales).chain(others).collect();
        let config = files::read_json(&catalog.folder.join(CONFIG))?;
        let mut base = Self { config, for_mlx: catalog.packaging().for_mlx, weights };
        base.orient_experts();
        Ok(base)
    }

    /// One square matrix fits either way, but the first stack has twice as many outputs as the second has inputs.
    fn orient_experts(&mut self) {
        let stacks = self.weights.iter().filter(|weight| weight.is_stack());
        let shapes: BTreeMap<_, _> = stacks.map(|weight| (weight.name.clone(), weight.shape.clone())).collect();
        for weight in &mut self.weights {
            let Some((module, rest)) = weight.name.rsplit_once(".experts.") else { continue };
            let end = if rest.ends_with(".weight") { ".weight" } else { "" };
            if let [Some(gate_up), Some(down)] =
                [GATE_UP, DOWN].map(|stack| shapes.get(&format!("{module}.experts.{stack}{end}")))
            {
                weight.is_transposed = weight.is_stack() && gate_up[1] == down[2] && gate_up[2] == 2 * down[1];
            }
        }
    }

    /// Quantizers store Qwen3-VL's experts one by one, but transformers reads them only in the published stacks.
    pub(super) fn stack_experts(&mut self) -> Result<()> {
        if self.config["model_type"] != "qwen3_vl_moe" {
            return Ok(());
        }
        let mut stacks = BTreeMap::<_, BTreeMap<_, _>>::new();
        self.weights.retain(|weight| match (Place::of(&weight.name), &weight.origin) {
            (Place { name, expert: Some(expert), half }, Origin::Stored(stored)) => {
                stacks.entry(name).or_default().insert((expert, half), stored.clone());
                false
            }
            _ => true,
        });
        for (name, parts) in stacks {
            let experts = parts.keys().next_back().map_or(0, |(last, _)| last + 1);
            let halves = if parts.keys().any(|(_, half)| half.is_some()) { 2 } else { 1 };
            let parts: Vec<_> = parts.into_values().collect();
            let first = Weight::stored(&parts[0]);
            let [_, rows, cols] = parts[0].stack();
            ensure!(
                parts.len() == experts * halves && parts.iter().all(|part| part.shape == [rows, cols]),
                "some of the matrices of {name} are missing or have another shape; download the model again"
            );
            let has_four_bits = parts.iter().any(|part| part.format.layout.is_four_bit());
            let shape = vec![experts, cols, halves * rows];
            let origin = Origin::Experts(parts);
            self.weights.push(Weight {
                name,
                shape,
                is_transposed: true,
                encoding: None,
                has_four_bits,
                origin,
                ..first
            });
        }
        Ok(())
    }

    pub(super) fn is_tied(&self) -> bool {
        let stated = [&self.config, &self.config["text_config"]].map(|part| part["tie_word_embeddings"].as_bool());
        stated[0]
            .or(stated[1])
            .unwrap_or_else(|| !self.weights.iter().any(|weight| weight.name.ends_with("lm_head.weight")))
    }

    /// Whether it is quantized as `--format fp8` would do it.
    pub(super) fn is_block_fp8(&self) -> bool {
        let mut quantized = self.weights.iter().filter(|weight| weight.is_quantized()).peekable();
        let is_block = |weight: &Weight| weight.parts().iter().any(|part| part.name.ends_with("_scale_inv"));
        quantized.peek().is_some() && quantized.all(is_block)
    }

    /// The type of most values, if the model is not quantized.
    pub(super) fn main_float(&self) -> Option<Float> {
        let values = |float| {
            let matching = self.weights.iter().filter(|weight| weight.encoding == Some(Encoding::Float(float)));
            matching.map(|weight| weight.shape.iter().product::<usize>()).sum::<usize>()
        };
        let main = [Float::F32, Float::F16, Float::Bf16].into_iter().max_by_key(|&float| values(float));
        main.filter(|_| !self.weights.iter().any(Weight::is_quantized))
    }
}

impl Weight {
    fn new(tensor: &StoredTensor, encoding: Option<Encoding>, origin: Origin) -> Self {
        let StoredTensor { name, shape, shard, .. } = tensor.clone();
        Self { name, shape, shard, is_transposed: false, encoding, has_four_bits: false, origin }
    }

    fn stored(stored: &LogicalWeight) -> Self {
        let weight = Self::new(&stored.tensors[0], encoding(stored), Origin::Stored(stored.clone()));
        // A float keeps the shape that it has in the file, also where that is a convolution in MLX's order.
        if weight.is_quantized() {
            Self { name: stored.name.clone(), shape: stored.shape.clone(), ..weight }
        } else {
            weight
        }
    }

    pub(super) fn is_stack(&self) -> bool {
        let name = Place::of(&names::common(&self.name)).name;
        self.shape.len() == 3 && name.rsplit('.').nth(1) == Some("experts")
    }

    /// [matrices, outputs, inputs]. A convolution's kernel counts as inputs.
    pub(super) fn stack(&self) -> [usize; 3] {
        match self.shape[..] {
            [experts, inputs, outputs] if self.is_transposed => [experts, outputs, inputs],
            [experts, outputs, inputs] if self.is_stack() => [experts, outputs, inputs],
            [outputs, _, ..] => [1, outputs, self.shape[1..].iter().product()],
            _ => [1, 1, self.shape.iter().product()],
        }
    }

    fn sources(&self) -> &[LogicalWeight] {
        match &self.origin {
            Origin::Stored(stored) => std::slice::from_ref(stored),
            Origin::Experts(parts) => parts,
            Origin::ActivationScale(_) | Origin::Other(_) => &[],
        }
    }

    /// The tensors that it is stored in. A stack that is still to be made has none.
    pub(super) fn parts(&self) -> &[StoredTensor] {
        match &self.origin {
            Origin::Stored(stored) => &stored.tensors,
            Origin::Experts(_) => &[],
            Origin::ActivationScale(tensor) | Origin::Other(tensor) => std::slice::from_ref(tensor),
        }
    }

    pub(super) fn declarations(&self) -> Vec<Declaration> {
        let declare =
            |part: &StoredTensor| Declaration { name: part.name.clone(), dtype: part.dtype, shape: part.shape.clone() };
        self.parts().iter().map(declare).collect()
    }

    /// Whether it holds numbers that an adapter can change.
    pub(super) fn is_real(&self) -> bool {
        !self.sources().is_empty()
    }

    pub(super) fn is_quantized(&self) -> bool {
        self.sources().iter().any(|source| source.format.layout.is_quantized())
    }

    pub(super) fn is_activation_scale(&self) -> bool {
        matches!(self.origin, Origin::ActivationScale(_))
    }

    pub(super) fn is_projection(&self) -> bool {
        let is_matrix = self.is_real() && (self.shape.len() == 2 || self.is_stack());
        is_matrix && names::is_projection(&Place::of(&self.name).name)
    }

    /// As in training, what is already in four bits is not rounded again.
    pub(super) fn takes_nf4(&self) -> bool {
        self.is_projection() && !self.has_four_bits
    }

    pub(super) fn format_name(&self) -> String {
        self.sources().first().map(|source| source.format.to_string()).unwrap_or_default()
    }

    /// `rows` count on through the matrices of [`Weight::stack`].
    pub(super) fn rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let [matrices, height, cols] = self.stack();
        let sources = self.sources();
        let mut out = vec![0.0; rows.len() * cols];
        match &self.origin {
            Origin::Stored(original) if self.is_transposed => {
                for (matrix, own_rows, at) in pieces(rows, height) {
                    let mut stored = vec![0.0; height * cols];
                    original.decode_rows(matrix * cols..(matrix + 1) * cols, &mut stored)?;
                    let turned = &transposed(&stored, cols, height)[own_rows.start * cols..own_rows.end * cols];
                    out[at * cols..][..turned.len()].copy_from_slice(turned);
                }
            }
            Origin::Stored(original) if !self.is_quantized() => {
                original.tensors[0].read_reals(rows.start * cols, &mut out)
            }
            _ => {
                for (source, own_rows, at) in pieces(rows, matrices * height / sources.len()) {
                    let len = own_rows.len() * cols;
                    sources[source].decode_rows(own_rows, &mut out[at * cols..][..len])?;
                }
            }
        }
        Ok(out)
    }

    /// Takes what has been read out of resident memory.
    pub(super) fn release(&self) {
        self.sources().iter().for_each(LogicalWeight::release);
    }
}

/// Cuts `rows` at multiples of `height`: each piece's number, its rows there, and its place among `rows`.
fn pieces(rows: Range<usize>, height: usize) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    (rows.start / height..rows.end.div_ceil(height)).map(move |piece| {
        let start = rows.start.max(piece * height);
        let end = rows.end.min((piece + 1) * height);
        (piece, start - piece * height..end - piece * height, start - rows.start)
    })
}

/// The encoding that fills exactly the weight's own tensors, if there is one.
fn encoding(weight: &LogicalWeight) -> Option<Encoding> {
    let float = Float::of(weight.tensors.last()?.dtype)?;
    let encoding = match weight.format.layout {
        Layout::F32 | Layout::Bf16 | Layout::F16 => Encoding::Float(float),
        Layout::Fp8 { block } => Encoding::BlockFp8 { block, scales: float },
        Layout::Integers { bits, group, .. } if weight.format.packing == Some("mlx") => {
            Encoding::Affine { bits, group, scales: float }
        }
        _ => return None,
    };
    let parts = encoding.parts(&weight.name, &weight.shape);
    let ours = parts.iter().map(|part| (part.dtype, part.bytes()));
    ours.eq(weight.tensors.iter().map(|part| (part.dtype, part.size()))).then_some(encoding)
}
