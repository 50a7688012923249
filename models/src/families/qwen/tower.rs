//! The tower of Qwen3-VL and Qwen3.5. In the former it also feeds the decoder's first blocks (DeepStack).

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::Patches;
use vlft_ops::{Activation, Tape, Var};

use super::{TOWER_EPS, TowerConfig};
use crate::Pass;
use crate::config::{Config, TextConfig, activation};
use crate::layers::{Block, Embedding, FeedForward, FusedAttention, Linear, Mlp, Norm, Sequences};
use crate::registry::Scope;
use crate::vision::{VisionEncoder, axial_angles};

#[derive(Deserialize)]
struct DeepStackConfig {
    #[serde(flatten)]
    tower: TowerConfig,
    num_position_embeddings: usize,
    #[serde(default)]
    deepstack_visual_indexes: Vec<usize>,
}

/// Joins each token's patches, and maps them to the decoder's width.
struct Merger {
    /// Over a patch or over a token, as its width says.
    norm: Norm,
    mlp: Mlp,
    patches: usize,
}

impl Merger {
    fn new(scope: &Scope, config: &TowerConfig, norm_width: usize) -> Self {
        Self {
            norm: Norm::layer(&scope.at("norm"), norm_width, TOWER_EPS),
            mlp: Mlp::new(scope, ["linear_fc1", "linear_fc2"], config.merger_widths(), Activation::Gelu),
            patches: config.spatial_merge_size.pow(2),
        }
    }

    fn forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.mlp.forward(tape, &self.norm.forward(tape, &tape.join_rows(x, self.patches)?)?, None)
    }
}

pub(super) struct DeepStackTower {
    patches: Patches,
    head_size: usize,
    rope_theta: f32,
    patch_embedding: Linear,
    /// A square grid, with this side.
    positions: (Embedding, usize),
    blocks: Vec<Arc<Block>>,
    merger: Merger,
    /// Each with the block that it follows.
    deep_mergers: Vec<(usize, Merger)>,
}

impl DeepStackTower {
    pub(super) fn new(scope: &Scope, config: &Config, text: &TextConfig) -> Result<Self> {
        let config: DeepStackConfig = config.vision(json!({"hidden_act": "gelu_pytorch_tanh", "rope_theta": 1e4}))?;
        let tower = &config.tower;
        let heads = config.tower.check(text)?;
        let side = config.num_position_embeddings.isqrt();
        ensure!(side > 0, "num_position_embeddings must be at least 1");
        let width = tower.hidden_size;
        let activation = activation(&tower.hidden_act)?;
        let blocks = (0..tower.depth).map(|layer| scope.at("blocks").at(layer)).map(|scope| {
            let norms = ["norm1", "norm2"].map(|name| Norm::layer(&scope.at(name), width, TOWER_EPS));
            let widths = [width, tower.intermediate_size, width];
            let mlp = Mlp::new(&scope.at("mlp"), ["linear_fc1", "linear_fc2"], widths, activation);
            Block::new(norms, FusedAttention::new(&scope.at("attn"), heads), mlp)
        });
        let deep_mergers = config.deepstack_visual_indexes.iter().enumerate().map(|(level, &block)| {
            (block, Merger::new(&scope.at("deepstack_merger_list").at(level), tower, tower.merger_widths()[0]))
        });
        Ok(Self {
            patches: tower.patches(),
            head_size: heads.size,
            rope_theta: tower.rope_theta,
            patch_embedding: tower.patch_embedding(scope, true),
            positions: (Embedding::new(&scope.at("pos_embed"), config.num_position_embeddings, width), side),
            blocks: blocks.collect(),
            merger: Merger::new(&scope.at("merger"), tower, width),
            deep_mergers: deep_mergers.collect(),
        })
    }

    /// The learned grid, stretched bilinearly so that its corners lie on the image's corner patches.
    fn stretched_positions(&self, tape: &Tape, grid: [usize; 2]) -> Result<Var> {
        let table = &self.positions.0;
        let side = self.positions.1;
        let neighbours = |at: usize, tokens: usize| {
            let source = (at * (side - 1)) as f32 / (tokens * self.patches.merge - 1).max(1) as f32;
            [(source as usize, 1.0 - source.fract()), ((source as usize + 1).min(side - 1), source.fract())]
        };
        let blends = self.patches.places(grid).map(|[row, col]| {
            let rows = neighbours(row, grid[0]);
            let cols = neighbours(col, grid[1]);
            rows.into_iter().flat_map(move |(row, a)| cols.map(|(col, b)| (row * side + col, a * b)))
        });
        table.blend(tape.engine(), blends)
    }
}

impl VisionEncoder for DeepStackTower {
    fn patches(&self) -> Patches {
        self.patches
    }

    fn blocks(&self) -> &[Arc<Block>] {
        &self.blocks
    }

    fn levels(&self) -> usize {
        1 + self.deep_mergers.len()
    }

    fn forward(&self, pass: &Pass, patches: &Var, grid: [usize; 2]) -> Result<Vec<Var>> {
        let tape = pass.tape;
        let mut features = Vec::new();
        let angles = axial_angles(tape.engine(), self.patches.places(grid), self.head_size, self.rope_theta)?;
        let sequences = Arc::new(Sequences::bidirectional([patches.rows()], Some(angles)));
        let mut x = self.patch_embedding.add_to(tape, patches, Some(&self.stretched_positions(tape, grid)?))?;
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.run(tape, x, &sequences, pass.recomputed_layers > 0)?;
            if let Some((_, merger)) = self.deep_mergers.iter().find(|(after, _)| *after == layer) {
                features.push(merger.forward(tape, &x)?);
            }
        }
        features.insert(0, self.merger.forward(tape, &x)?);
        Ok(features)
    }
}
