//! The vision tower: blocks like the decoder's over an image's patches, then the mean of each token's patches.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::Patches;
use vlft_ops::{AttentionHeads, Tensor, Var};
use vlft_weights::Role;

use super::attention::AttentionConfig;
use super::block::{BlockConfig, SandwichBlock};
use super::config::KeySource;
use super::projection::ProjectionKind;
use crate::config::{Config, activation, ensure_sizes};
use crate::layers::{Block, Embedding, Heads, Linear, Norm, Pass, Rope, Sequences};
use crate::registry::{Destination, Scope, Slot};
use crate::vision::{VisionEncoder, patch_counts};

#[derive(Deserialize)]
struct TowerConfig {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    hidden_activation: String,
    rms_norm_eps: f32,
    rope_theta: f32,
    patch_size: usize,
    pooling_kernel_size: usize,
    position_embedding_size: usize,
    use_clipped_linears: bool,
    standardize: bool,
}

pub(super) struct Tower {
    patches: Patches,
    input_proj: Linear,
    /// A row for each column of patches, and then one for each row of them.
    positions: Embedding,
    longest_side: usize,
    blocks: Vec<Arc<dyn Block>>,
    /// Each channel's mean and scale.
    standardization: Option<[Slot<Tensor>; 2]>,
    norm: Norm,
    connector: Linear,
}

impl Tower {
    pub(super) fn new(scope: &Scope, config: &Config, decoder_size: usize) -> Result<Self> {
        ensure!(config.0["vision_config"].is_object(), "vision_config is missing; vlft trains models that read images");
        let config: TowerConfig = config.vision(json!({
            "num_hidden_layers": 16, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12,
            "num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
            "rope_theta": 100.0, "patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10240,
            "use_clipped_linears": false, "standardize": false,
        }))?;
        ensure_sizes!(config, num_hidden_layers, hidden_size, intermediate_size, num_attention_heads, head_dim);
        ensure_sizes!(config, patch_size, pooling_kernel_size, position_embedding_size);
        let TowerConfig { hidden_size, intermediate_size, head_dim, rms_norm_eps: eps, .. } = config;
        let [heads, kv_heads] = [config.num_attention_heads, config.num_key_value_heads];
        ensure!(heads.is_multiple_of(kv_heads), "vision_config's num_key_value_heads must divide the heads");
        ensure!(head_dim.is_multiple_of(4), "vision_config's head_dim must be a multiple of 4");
        let patches = Patches { side: config.patch_size, merge: config.pooling_kernel_size, frames: 1 };
        ensure!(patches.token_side() <= 1024, "vision_config's tokens must be at most 1024 pixels a side");

        let shape = AttentionHeads { heads, kv_heads, head_dim, scale: 1.0 };
        let heads = Heads { shape, rope: Some(Rope::in_halves(head_dim, config.rope_theta)), window: None };
        let activation = activation("hidden_activation", &config.hidden_activation)?;
        let block = |layer| {
            let keys = KeySource::Own { has_v_proj: true, is_shared: false };
            let projections = ProjectionKind::Wrapped { is_clamped: config.use_clipped_linears };
            let attention = AttentionConfig { layer, heads: heads.clone(), keys, projections };
            let config = BlockConfig { hidden_size, intermediate_size, eps, activation, attention };
            Arc::new(SandwichBlock::new(&scope.at("encoder.layers").at(layer), config)) as _
        };
        let buffer = |name| scope.at(name).declare(&[hidden_size], Role::Buffer, Destination::Vector);
        let table_shape = [2, config.position_embedding_size, hidden_size];
        let connector = scope.elsewhere("model.embed_vision.embedding_projection");
        Ok(Self {
            patches,
            input_proj: Linear::new(
                &scope.at("patch_embedder.input_proj"),
                3 * patches.side.pow(2),
                hidden_size,
                false,
            ),
            positions: Embedding::of_tensor(&scope.at("patch_embedder.position_embedding_table"), &table_shape),
            longest_side: config.position_embedding_size,
            blocks: (0..config.num_hidden_layers).map(block).collect(),
            standardization: config.standardize.then(|| ["std_bias", "std_scale"].map(buffer)),
            norm: Norm::without_gain(scope, hidden_size, eps),
            connector: Linear::new(&connector, hidden_size, decoder_size, false),
        })
    }
}

impl VisionEncoder for Tower {
    fn patches(&self) -> Patches {
        self.patches
    }

    fn longest_side(&self) -> usize {
        self.longest_side
    }

    fn forward(&self, pass: &Pass, patches: &Var, grids: &[[usize; 2]]) -> Result<Vec<Var>> {
        let tape = pass.tape;
        let places = Vec::from_iter(grids.iter().flat_map(|&grid| self.patches.places(grid)));
        let terms = |patch: usize| [(places[patch][1], 1.0), (self.longest_side + places[patch][0], 1.0)];
        let positions = self.positions.weighted_rows(tape.engine(), places.len(), terms)?;
        let mut x = self.input_proj.add_to(tape, patches, Some(&positions))?;
        drop(positions);

        let positions = places.into_iter().map(|[row, col]| [0, row, col]).collect();
        let sequences = Rc::new(Sequences::bidirectional(patch_counts(self.patches, grids), positions));
        for block in &self.blocks {
            x = pass.run_tower_block(block, &sequences, x)?;
        }
        let pooled = self.patches.merge.pow(2);
        x = tape.pool_rows(&x, pooled, (x.width() as f32).sqrt() / pooled as f32)?;
        if let Some([means, scales]) = &self.standardization {
            x = tape.standardize(&x, means.loaded()?, scales.loaded()?)?;
        }
        Ok(vec![self.connector.forward(tape, &self.norm.forward(tape, &x)?)?])
    }
}
