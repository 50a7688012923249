//! The element-wise step that a matmul on tensor cores applies to its output.

use super::launch::{Argument, Either};
use super::{View, ViewMut};
use crate::Activation;

/// Encodes as `Epilogue` in `epilogue.cuh`, which describes each.
pub(super) enum Epilogue<'a> {
    None,
    Activate(Activation),
    Glu { activation: Activation, weights: View<'a>, hidden: ViewMut<'a> },
    GluBackward { activation: Activation, weights: View<'a>, gate_up: View<'a>, d_weight_terms: ViewMut<'a> },
}

impl Epilogue<'_> {
    /// How many of a product's `width` columns are divided among the blocks.
    pub(super) fn span(&self, width: usize) -> usize {
        if let Self::Glu { .. } = self { width / 2 } else { width }
    }
}

impl Argument for Epilogue<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        let (kind, activation, inputs, result) = match self {
            Self::None => (0u32, Activation::IDENTITY, [None, None], None),
            Self::Activate(activation) => (1, *activation, [None, None], None),
            Self::Glu { activation, weights, hidden } => (2, *activation, [Some(weights), None], Some(hidden)),
            Self::GluBackward { activation, weights, gate_up, d_weight_terms } => {
                (3, *activation, [Some(weights), Some(gate_up)], Some(d_weight_terms))
            }
        };
        let inputs = inputs.map(|input| input.map_or(0, |input| input.address));
        (kind, activation, inputs, result.map_or(0, |result| result.address)).encode(words);
    }

    fn traffic(&self) -> usize {
        match self {
            Self::None | Self::Activate(_) => 0,
            Self::Glu { weights, hidden, .. } => weights.traffic() + hidden.traffic(),
            Self::GluBackward { weights, gate_up, d_weight_terms, .. } => {
                weights.traffic() + Either(*gate_up).traffic() + d_weight_terms.traffic()
            }
        }
    }
}
