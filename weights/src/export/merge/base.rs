//! The checkpoint that an adapter is merged into, with every matrix read as [outputs, inputs].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::export::ModelLayout;
use crate::export::encode::{Encoding, Float};
use crate::files::{self, MODEL_CONFIG};
use crate::frozen::transposed;
use crate::layout::as_matrices;
use crate::names::{self, DOWN, GATE_UP};
use crate::tensors::Declaration;
use crate::{Catalog, Layout, LogicalWeight, Place, StoredTensor};

pub(super) struct Base {
    pub(super) config: Value,
    pub(super) for_mlx: bool,
    pub(super) weights: Vec<Weight>,
}

/// A weight, or another tensor of the checkpoint, with the name, shape and shard that it will be written with.
#[derive(Default)]
pub(super) struct Weight {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) shard: Arc<str>,
    /// A stack of experts whose shape is [experts, inputs, outputs].
    pub(super) is_transposed: bool,
    /// How it is stored. None for a format that vlft does not write.
    pub(super) encoding: Option<Encoding>,
    /// The tensors that it is stored in. A stack that the merge makes out of single experts has none.
    pub(super) tensors: Vec<StoredTensor>,
    /// Where its values come from: one weight, or each expert's matrices in order. Empty for tensors like position ids.
    sources: Vec<LogicalWeight>,
    pub(super) is_activation_scale: bool,
    /// It is stored in four bits, or another part of the same stack of experts is.
    has_four_bits: bool,
    /// It is in a layer past the decoder's last, which only drafts tokens.
    is_draft: bool,
}

impl Base {
    pub(super) fn new(catalog: &Catalog) -> Result<Self> {
        let fused_name = |weight: &LogicalWeight| Place::of(&names::canonical(&weight.name)).name;
        let four_bit = catalog.weights.values().filter(|weight| weight.format.layout.is_four_bit());
        let four_bit = BTreeSet::from_iter(four_bit.map(fused_name));
        let stored =
            |weight| Weight { has_four_bits: four_bit.contains(&fused_name(weight)), ..Weight::stored(weight) };
        let scale = |tensor| Weight { is_activation_scale: true, ..Weight::opaque(tensor) };
        let mut weights = Vec::from_iter(catalog.weights.values().map(stored));
        weights.extend(catalog.activation_scales.iter().map(scale).chain(catalog.others.iter().map(Weight::opaque)));
        let config: Value = files::read_json(&catalog.folder.join(MODEL_CONFIG))?;
        let layers = config["text_config"]["num_hidden_layers"].as_u64().unwrap_or(u64::MAX);
        weights.iter_mut().for_each(|weight| weight.is_draft = names::decoder_layer(&weight.name) >= Some(layers));
        let mut base = Self { config, for_mlx: catalog.packaging().for_mlx, weights };
        base.orient_experts();
        Ok(base)
    }

    /// Finds the stacks that are stored transposed. A square matrix fits either way, so this compares a layer's two
    /// stacks: gate_up_proj has twice as many outputs as down_proj has inputs.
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

    /// Joins experts that are stored one by one into stacks, for a model that transformers reads only that way.
    pub(super) fn stack_experts(&mut self) -> Result<()> {
        let layout = ModelLayout::of(&self.config);
        if !layout.needs_stacked_experts {
            return Ok(());
        }
        let mut stacks = BTreeMap::<_, BTreeMap<_, _>>::new();
        self.weights.retain(|weight| match (Place::of(&weight.name), weight.sources.first()) {
            (Place { name, expert: Some(expert), half, .. }, Some(stored)) => {
                stacks.entry(name).or_default().insert((expert, half), stored.clone());
                false
            }
            _ => true,
        });
        for (name, parts) in stacks {
            let experts = parts.keys().next_back().map_or(0, |(last, _)| last + 1);
            let halves = if parts.keys().any(|(_, half)| half.is_some()) { 2 } else { 1 };
            let parts: Vec<_> = parts.into_values().collect();
            let [_, rows, cols] = parts[0].stack();
            ensure!(
                parts.len() == experts * halves && parts.iter().all(|part| part.shape == [rows, cols]),
                "some of the matrices of {name} are missing or have another shape; download the model again"
            );
            let is_transposed = layout.has_transposed_stacks;
            self.weights.push(Weight {
                name,
                shape: if is_transposed {
                    vec![experts, cols, halves * rows]
                } else {
                    vec![experts, halves * rows, cols]
                },
                shard: parts[0].tensors[0].shard.clone(),
                is_transposed,
                has_four_bits: parts.iter().any(|part| part.format.layout.is_four_bit()),
                sources: parts,
                ..Weight::default()
            });
        }
        Ok(())
    }

    pub(super) fn is_tied(&self) -> bool {
        let stated =
            [&self.config, &self.config["text_config"]].iter().find_map(|part| part["tie_word_embeddings"].as_bool());
        stated.unwrap_or_else(|| !self.weights.iter().any(|weight| weight.name.ends_with("lm_head.weight")))
    }

    /// Whether the model is already in the block FP8 that `--format fp8` writes.
    pub(super) fn is_block_fp8(&self) -> bool {
        let mut quantized = self.weights.iter().filter(|weight| weight.is_quantized()).peekable();
        let is_block = |weight: &Weight| weight.tensors.iter().any(|part| part.name.ends_with("_scale_inv"));
        quantized.peek().is_some() && quantized.all(is_block)
    }

    /// The float type that holds the most parameters. None if the model is quantized.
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
    /// A tensor that can only be copied.
    fn opaque(tensor: &StoredTensor) -> Self {
        let StoredTensor { name, shape, shard, .. } = tensor.clone();
        Self { name, shape, shard, tensors: vec![tensor.clone()], ..Self::default() }
    }

    fn stored(stored: &LogicalWeight) -> Self {
        let first = &stored.tensors[0];
        Self {
            name: stored.name.clone(),
            // A float keeps the shape that it has in the file, even a convolution in MLX's order.
            shape: if stored.format.layout.is_quantized() { &stored.shape } else { &first.shape }.clone(),
            encoding: encoding(stored),
            tensors: stored.tensors.to_vec(),
            sources: vec![stored.clone()],
            ..Self::opaque(first)
        }
    }

    pub(super) fn is_stack(&self) -> bool {
        let name = Place::of(&names::canonical(&self.name)).name;
        self.shape.len() == 3 && name.rsplit('.').nth(1) == Some("experts")
    }

    /// [matrices, outputs, inputs]. A convolution's kernel counts as inputs.
    pub(super) fn stack(&self) -> [usize; 3] {
        match self.shape[..] {
            [experts, inputs, outputs] if self.is_transposed => [experts, outputs, inputs],
            _ => as_matrices(&self.shape, self.is_stack()),
        }
    }

    pub(super) fn declarations(&self) -> Vec<Declaration> {
        let declare =
            |part: &StoredTensor| Declaration { name: part.name.clone(), dtype: part.dtype, shape: part.shape.clone() };
        self.tensors.iter().map(declare).collect()
    }

    /// Whether it holds numbers that an adapter can change.
    pub(super) fn is_adaptable(&self) -> bool {
        !self.sources.is_empty()
    }

    pub(super) fn is_quantized(&self) -> bool {
        self.sources.iter().any(|source| source.format.layout.is_quantized())
    }

    pub(super) fn is_projection(&self) -> bool {
        let is_matrix = self.is_adaptable() && (self.shape.len() == 2 || self.is_stack());
        is_matrix && names::is_projection(&Place::of(&self.name).name)
    }

    /// Whether training with NF4 rounds this weight. Four-bit weights are not rounded again.
    pub(super) fn takes_nf4(&self) -> bool {
        self.is_projection() && !self.has_four_bits && !self.is_draft
    }

    pub(super) fn format_name(&self) -> String {
        self.sources.first().map(|source| source.format.to_string()).unwrap_or_default()
    }

    /// The values of `rows`, which are numbered on through the matrices of [`Weight::stack`].
    pub(super) fn rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let [matrices, height, cols] = self.stack();
        let mut out = vec![0.0; rows.len() * cols];
        match &self.sources[..] {
            // Single experts are never stored transposed, even if the stack that is made of them is written that way.
            [original] if self.is_transposed && !self.tensors.is_empty() => {
                for (matrix, piece_rows, at) in split_rows(rows, height) {
                    let mut stored = vec![0.0; height * cols];
                    original.decode_rows(matrix * cols..(matrix + 1) * cols, &mut stored)?;
                    let wanted = &transposed(&stored, cols, height)[piece_rows.start * cols..piece_rows.end * cols];
                    out[at * cols..][..wanted.len()].copy_from_slice(wanted);
                }
            }
            [original] if !self.is_quantized() => original.tensors[0].read_floats(rows.start * cols, &mut out),
            sources => {
                for (source, piece_rows, at) in split_rows(rows, matrices * height / sources.len()) {
                    let len = piece_rows.len() * cols;
                    sources[source].decode_rows(piece_rows, &mut out[at * cols..][..len])?;
                }
            }
        }
        Ok(out)
    }

    /// Takes what has been read out of resident memory.
    pub(super) fn release(&self) {
        self.sources.iter().for_each(LogicalWeight::release);
    }
}

/// Splits `rows` among pieces of `height` rows. Yields (the piece, the rows inside it, their offset in `rows`).
fn split_rows(rows: Range<usize>, height: usize) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    (rows.start / height..rows.end.div_ceil(height)).map(move |piece| {
        let start = rows.start.max(piece * height);
        let end = rows.end.min((piece + 1) * height);
        (piece, start - piece * height..end - piece * height, start - rows.start)
    })
}

/// The encoding that would write tensors of exactly the types and sizes that the weight is stored in, if there is one.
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
    let written = parts.iter().map(|part| (part.dtype, part.bytes()));
    written.eq(weight.tensors.iter().map(|part| (part.dtype, part.size()))).then_some(encoding)
}
