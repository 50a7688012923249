//! What a model expects to find in a checkpoint.

use serde::{Deserialize, Serialize};

use crate::{Layout, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Always kept as stored.
    Plain,
    /// One of the decoder's matrices, which quantization applies to.
    Projection,
    /// A stack of projections: [experts, outputs, inputs], or on disk also [experts, inputs, outputs].
    Experts,
    /// A tied weight's second name, which a checkpoint may leave out.
    Alias,
}

/// A tensor, with the name and shape that transformers gives it in memory.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
}

/// Every tensor of a model.
#[derive(Clone, Default)]
pub struct Schema {
    pub tensors: Vec<TensorSpec>,
    /// Prefixes that files use, each with the one that it stands for in memory.
    pub renamed_prefixes: &'static [(&'static str, &'static str)],
    /// Modules that files may hold, at any depth, and that the model does not run.
    pub ignored_modules: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    None,
    Nf4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    pub format: &'static str,
    /// Scales included.
    pub bytes: usize,
    /// The files have it in four bits, or some of its experts.
    pub has_four_bits: bool,
}

impl TensorSpec {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// A tied weight counts once.
    pub fn parameters(&self) -> usize {
        if self.role == Role::Alias { 0 } else { self.elements() }
    }

    pub fn is_projection(&self) -> bool {
        matches!(self.role, Role::Projection | Role::Experts)
    }

    /// Its storage in memory, if `quantization` changes it. What is already in four bits is not rounded again.
    pub fn rounded(&self, stored: Storage, quantization: Quantization) -> Option<Storage> {
        let is_rounded = quantization == Quantization::Nf4 && self.is_projection() && !stored.has_four_bits;
        is_rounded.then(|| Layout::Nf4.storage(self.stack()))
    }

    /// [matrices, outputs, inputs]. A convolution's kernel counts as inputs, and a vector is one row.
    pub fn stack(&self) -> [usize; 3] {
        match self.shape[..] {
            [experts, outputs, inputs] if self.role == Role::Experts => [experts, outputs, inputs],
            [outputs, _, ..] => [1, outputs, self.elements() / outputs],
            _ => [1, 1, self.elements()],
        }
    }
}

impl Schema {
    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(TensorSpec::parameters).sum()
    }

    /// Where the weight that files call `stored` lies in this model.
    pub fn place(&self, stored: &str) -> Place {
        Place::of(&self.name_in_memory(stored))
    }

    pub(crate) fn name_in_memory(&self, stored: &str) -> String {
        let renamed = |(old, new): &(&str, &str)| Some(format!("{new}{}", stored.strip_prefix(old)?));
        self.renamed_prefixes.iter().find_map(renamed).unwrap_or_else(|| stored.to_owned())
    }
}

/// The first few of `items`, and how many more there are.
pub(crate) fn some_of(items: &[String]) -> String {
    const SHOWN: usize = 5;
    let listed = items[..items.len().min(SHOWN)].join(", ");
    if items.len() > SHOWN { format!("{listed} and {} more", items.len() - SHOWN) } else { listed }
}
