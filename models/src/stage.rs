//! A part of a model, for a process that holds only some of its layers, and what passes from one part to the next.

use std::ops::Range;

use vlft_ops::Var;
use vlft_weights::Role;

use crate::registry::{Component, Declared, Destination};
use crate::{Model, Workload};

/// What one process holds. Any can look up token embeddings, which stay in the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    pub has_tower: bool,
    /// It may be empty.
    pub layers: Range<usize>,
    /// With the last norm.
    pub has_head: bool,
}

/// A batch between two layers.
pub struct HiddenStates {
    /// A row for each token. After the last layer, only those of the sequences' tails.
    pub rows: Var,
    /// For each tile of the batch, the features that have yet to enter: one before each layer, as long as they last.
    pub features: Vec<Vec<Var>>,
}

impl HiddenStates {
    /// The rows, then each tile's features.
    pub fn into_matrices(self) -> Vec<Var> {
        std::iter::once(self.rows).chain(self.features.into_iter().flatten()).collect()
    }

    pub fn from_matrices(matrices: &[Var], tiles: usize) -> Self {
        Self { rows: matrices[0].clone(), features: Self::by_tile(&matrices[1..], tiles) }
    }

    /// Every tile has as many features as any other.
    pub fn by_tile(features: &[Var], tiles: usize) -> Vec<Vec<Var>> {
        features.chunks((features.len() / tiles.max(1)).max(1)).map(<[Var]>::to_vec).collect()
    }
}

impl From<Var> for HiddenStates {
    fn from(rows: Var) -> Self {
        Self { rows, features: Vec::new() }
    }
}

impl Model {
    pub fn whole(&self) -> Stage {
        Stage { has_tower: true, layers: 0..self.layers(), has_head: true }
    }

    /// About how many multiplications take a batch forward through the stage's part of the decoder.
    pub fn decoder_products(&self, stage: &Stage, work: Workload) -> usize {
        let language = self
            .registry
            .tensors
            .iter()
            .filter(|declared| declared.component == Component::Language && self.keeps(stage, declared));
        let products = language.map(|Declared { spec, .. }| {
            let rows = match self.network.decoder.layer_of(&spec.name) {
                None => work.supervised_tokens,
                Some(layer) if layer + 1 == self.layers() => work.tail_tokens,
                Some(_) => work.tokens,
            };
            let [_, outputs, inputs] = spec.stack();
            rows * outputs * inputs * if spec.role == Role::Experts { self.registry.matrices_a_token } else { 1 }
        });
        products.sum()
    }

    /// The same for the tower. Its blocks see every patch, and attend within a tile; its mergers see only tokens.
    pub fn tower_products(&self, work: Workload) -> usize {
        let tower = &self.network.tower;
        let weights = self.registry.tensors.iter();
        let patches = tower.patches().merge.pow(2);
        let width = tower.blocks()[0].width();
        let is_in_block = |declared: &Declared| declared.spec.shape.contains(&width);
        let weights = weights.filter(|declared| declared.component == Component::Vision);
        let matrices =
            weights.map(|declared| declared.spec.elements() * if is_in_block(declared) { patches } else { 1 });
        let attention = tower.blocks().len() * 2 * width * patches * patches * work.tile_tokens;
        work.image_tokens * (matrices.sum::<usize>() + attention)
    }

    /// Whether the stage keeps the tensor in memory. Token embeddings count only where they are also the output head.
    pub(crate) fn keeps(&self, stage: &Stage, declared: &Declared) -> bool {
        let decoder = &self.network.decoder;
        match (declared.component, &declared.destination, decoder.layer_of(&declared.spec.name)) {
            (Component::Vision, ..) => stage.has_tower,
            (_, Destination::Embedding(_), _) => stage.has_head && decoder.is_tied,
            (_, _, Some(layer)) => stage.layers.contains(&layer),
            (_, _, None) => stage.has_head,
        }
    }
}
