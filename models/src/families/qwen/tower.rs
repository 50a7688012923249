//! The tower of Qwen3-VL and Qwen3.5. In the former it also feeds the decoder's first blocks (DeepStack).

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::Patches;
use vlft_ops::{Activation, Tape, Var};

use super::{TOWER_EPS, TowerConfig};
use crate::config::{Config, TextConfig, activation};
use crate::layers::{Block, Embedding, FusedAttention, Linear, Mlp, Norm, Pass, PreNormBlock, Sequences};
use crate::registry::Scope;
use crate::vision::{VisionEncoder, patch_counts, patch_positions};

#[derive(Deserialize)]
struct DeepStackConfig {
    #[serde(flatten)]
    tower: TowerConfig,
    num_position_embeddings: usize,
    #[serde(default)]
    deepstack_visual_indexes: Vec<usize>,
}

/// Concatenates each token's patches, and maps them to the decoder's hidden size.
struct Merger {
    /// Over each patch in the final merger, and over the concatenated patches in DeepStack's.
    norm: Norm,
    mlp: Mlp,
    patches: usize,
}

impl Merger {
    fn new(scope: &Scope, config: &TowerConfig, norm_size: usize) -> Self {
        Self {
            norm: Norm::layer(&scope.at("norm"), norm_size, TOWER_EPS),
            mlp: Mlp::new(scope, ["linear_fc1", "linear_fc2"], config.merger_sizes(), Activation::Gelu),
            patches: config.spatial_merge_size.pow(2),
        }
    }

    fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.mlp.forward(tape, &self.norm.forward(tape, &tape.join_rows(x, self.patches)?)?, None)
    }
}

pub(super) struct DeepStackTower {
    patches: Patches,
    patch_embedding: Linear,
    /// Learned, for a square grid of patches.
    position_embedding: Embedding,
    blocks: Vec<Arc<dyn Block>>,
    merger: Merger,
    /// DeepStack's mergers, each with the number of the block whose output it reads.
    deep_mergers: Vec<(usize, Merger)>,
}

impl DeepStackTower {
    pub(super) fn new(scope: &Scope, config: &Config, text: &TextConfig) -> Result<Self> {
        let config: DeepStackConfig = config.vision(json!({"hidden_act": "gelu_pytorch_tanh", "rope_theta": 1e4}))?;
        let tower = &config.tower;
        let heads = tower.heads(text)?;
        ensure!(config.num_position_embeddings > 0, "num_position_embeddings must be at least 1");
        let hidden_size = tower.hidden_size;
        let activation = activation("hidden_act", &tower.hidden_act)?;
        let blocks = (0..tower.depth).map(|layer| scope.at("blocks").at(layer)).map(|scope| {
            let norms = ["norm1", "norm2"].map(|name| Norm::layer(&scope.at(name), hidden_size, TOWER_EPS));
            let sizes = [hidden_size, tower.intermediate_size, hidden_size];
            let mlp = Mlp::new(&scope.at("mlp"), ["linear_fc1", "linear_fc2"], sizes, activation);
            PreNormBlock::with_norms(
                norms,
                Box::new(FusedAttention::new(&scope.at("attn"), heads.clone())),
                Box::new(mlp),
            )
        });
        let deep_mergers = config.deepstack_visual_indexes.iter().enumerate().map(|(level, &block)| {
            (block, Merger::new(&scope.at("deepstack_merger_list").at(level), tower, tower.merger_sizes()[0]))
        });
        Ok(Self {
            patches: tower.patches(),
            patch_embedding: tower.patch_embedding(scope, true),
            position_embedding: Embedding::new(&scope.at("pos_embed"), config.num_position_embeddings, hidden_size),
            blocks: blocks.collect(),
            merger: Merger::new(&scope.at("merger"), tower, hidden_size),
            deep_mergers: deep_mergers.collect(),
        })
    }

    /// The position embeddings, interpolated bilinearly to each image's grid, with the corners aligned.
    fn interpolated_positions(&self, tape: &Tape, grids: &[[usize; 2]]) -> Result<Var> {
        let side = self.position_embedding.spec.shape[0].isqrt();
        let neighbours = |at: usize, tokens: usize| {
            let source = (at * (side - 1)) as f32 / (tokens * self.patches.merge - 1).max(1) as f32;
            [(source as usize, 1.0 - source.fract()), ((source as usize + 1).min(side - 1), source.fract())]
        };
        let positions =
            Vec::from_iter(grids.iter().flat_map(|&grid| self.patches.places(grid).map(move |place| (grid, place))));
        self.position_embedding.weighted_rows(tape.engine(), positions.len(), |patch| {
            let (grid, [row, col]) = positions[patch];
            let rows = neighbours(row, grid[0]);
            let cols = neighbours(col, grid[1]);
            rows.into_iter().flat_map(move |(row, a)| cols.map(|(col, b)| (row * side + col, a * b)))
        })
    }
}

impl VisionEncoder for DeepStackTower {
    fn patches(&self) -> Patches {
        self.patches
    }

    fn levels(&self) -> usize {
        1 + self.deep_mergers.len()
    }

    fn forward(&self, pass: &Pass, patches: &Var, grids: &[[usize; 2]]) -> Result<Vec<Var>> {
        let tape = pass.tape;
        let mut features = Vec::new();
        let sequences =
            Rc::new(Sequences::bidirectional(patch_counts(self.patches, grids), patch_positions(self.patches, grids)));
        let mut x = self.patch_embedding.add_to(tape, patches, Some(&self.interpolated_positions(tape, grids)?))?;
        for (layer, block) in self.blocks.iter().enumerate() {
            x = pass.run_tower_block(block, &sequences, x)?;
            if let Some((_, merger)) = self.deep_mergers.iter().find(|(after, _)| *after == layer) {
                features.push(merger.forward(tape, &x)?);
            }
        }
        features.insert(0, self.merger.forward(tape, &x)?);
        Ok(features)
    }
}
