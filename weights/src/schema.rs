//! What a model expects to find in a checkpoint.

use serde::{Deserialize, Serialize};

use crate::layout::{Layout, Storage, as_matrices};
use crate::names::{Place, transformers_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Always kept as stored.
    Plain,
    /// Kept as stored, and no parameter in transformers' count.
    Buffer,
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
    /// (prefix in files, prefix in memory), for a family's other names. MLX's names need no entry. One that starts
    /// with a dot matches anywhere in a name.
    pub renamed_prefixes: &'static [(&'static str, &'static str)],
    /// Modules that files may hold, at any depth, and that the model does not run.
    pub ignored_modules: &'static [&'static str],
    /// The full names of modules that files may hold though they have no effect, such as a layer's own keys where it
    /// shares another's.
    pub unused_modules: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    None,
    Nf4,
}

impl TensorSpec {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// A tied weight counts once.
    pub fn parameters(&self) -> usize {
        if matches!(self.role, Role::Alias | Role::Buffer) { 0 } else { self.elements() }
    }

    pub fn is_projection(&self) -> bool {
        matches!(self.role, Role::Projection | Role::Experts)
    }

    /// The tensor's storage after `quantization`, if that changes it. Four-bit weights are not rounded again.
    pub fn rounded(&self, stored: Storage, quantization: Quantization) -> Option<Storage> {
        let is_rounded = quantization == Quantization::Nf4 && self.is_projection() && !stored.has_four_bits;
        is_rounded.then(|| Layout::Nf4.storage(self.stack()))
    }

    /// [matrices, outputs, inputs]. A convolution's kernel counts as inputs, and a vector is one row.
    pub fn stack(&self) -> [usize; 3] {
        as_matrices(&self.shape, self.role == Role::Experts)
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

    /// Whether the module or tensor that files call `stored` is one of [`Schema::unused_modules`], or lies in one.
    pub(crate) fn is_unused(&self, stored: &str) -> bool {
        let name = self.name_in_memory(stored);
        let mut rests = self.unused_modules.iter().filter_map(|module| name.strip_prefix(module));
        rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    pub(crate) fn name_in_memory(&self, stored: &str) -> String {
        let renamed = |(old, new): &(&str, &str)| Some(format!("{new}{}", stored.strip_prefix(old)?));
        let name = self.renamed_prefixes.iter().find_map(renamed).unwrap_or_else(|| transformers_name(stored));
        let anywhere = self.renamed_prefixes.iter().filter(|(old, _)| old.starts_with('.'));
        anywhere.fold(name, |name, (old, new)| name.replace(old, new))
    }
}
