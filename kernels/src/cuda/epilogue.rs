//! The element-wise step that a matmul on tensor cores applies to its output.

use super::launch::{Argument, Either};
use super::{View, ViewMut};
use crate::Activation;

/// Encodes as `Epilogue` in `epilogue.cuh`, which describes each.
pub(super) enum Epilogue<'a> {
    None,
    Activate(Activation),
    Swiglu { weights: View<'a>, hidden: ViewMut<'a> },
    SwigluBackward { weights: View<'a>, gate_up: View<'a>, d_weight_terms: ViewMut<'a> },
}

impl Epilogue<'_> {
    /// How many of a product's `width` columns are divided among the blocks.
    pub(super) fn span(&self, width: usize) -> usize {
        if let Self::Swiglu { .. } = self { width / 2 } else { width }
    }
}

impl Argument for Epilogue<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        let unused = Activation::Silu;
        let (kind, activation, inputs, result) = match self {
            Self::None => (0u32, unused, [None, None], None),
            Self::Activate(activation) => (1, *activation, [None, None], None),
            Self::Swiglu { weights, hidden } => (2, unused, [Some(weights), None], Some(hidden)),
            Self::SwigluBackward { weights, gate_up, d_weight_terms } => {
                (3, unused, [Some(weights), Some(gate_up)], Some(d_weight_terms))
            }
        };
        let inputs = inputs.map(|input| input.map_or(0, |input| input.address));
        (kind, activation, inputs, result.map_or(0, |result| result.address)).encode(words);
    }

    fn traffic(&self) -> usize {
        match self {
            Self::None | Self::Activate(_) => 0,
            Self::Swiglu { weights, hidden } => weights.traffic() + hidden.traffic(),
            Self::SwigluBackward { weights, gate_up, d_weight_terms } => {
                weights.traffic() + Either(*gate_up).traffic() + d_weight_terms.traffic()
            }
        }
    }
}
