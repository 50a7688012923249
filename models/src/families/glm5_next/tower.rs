//! The vision tower: blocks with norms on q and k, a convolution that joins each token's patches, and a gated merger.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::Patches;
use vlft_ops::{self as ops, Activation, Tensor, Var, Weight};
use vlft_weights::Role;

use crate::config::{Config, ensure_sizes};
use crate::layers::{Block, FusedAttention, GatedMlp, Heads, Linear, Norm, Pass, PreNormBlock, Rope, Sequences};
use crate::registry::{Destination, Scope, Slot};
use crate::vision::{VisionEncoder, patch_counts, patch_positions};

/// That of the merger's LayerNorm, which the config does not have.
const MERGER_EPS: f32 = 1e-5;

#[derive(Deserialize)]
struct TowerConfig {
    depth: usize,
    hidden_size: usize,
    intermediate_size: usize,
    projection_intermediate_size: usize,
    out_hidden_size: usize,
    num_heads: usize,
    hidden_act: String,
    attention_bias: bool,
    swiglu_limit: f32,
    rms_norm_eps: f32,
    rope_theta: f32,
    patch_size: usize,
    spatial_merge_size: usize,
    temporal_patch_size: usize,
}

impl TowerConfig {
    fn read(config: &Config, outputs: usize) -> Result<Self> {
        let own: Self = config.vision(json!({
            "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "projection_intermediate_size": 10_240,
            "out_hidden_size": 1536, "num_heads": 16, "hidden_act": "silu", "attention_bias": true,
            "swiglu_limit": 10.0, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "patch_size": 14, "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        }))?;
        ensure_sizes!(own, depth, hidden_size, intermediate_size, projection_intermediate_size, num_heads);
        ensure_sizes!(own, patch_size, spatial_merge_size, temporal_patch_size);
        ensure!(own.out_hidden_size == outputs, "out_hidden_size must be the language model's hidden_size");
        ensure!(own.hidden_size.is_multiple_of(4 * own.num_heads), "the tower's head size must be a multiple of 4");
        ensure!(own.hidden_act == "silu", "the tower's hidden_act is {:?}; vlft supports silu", own.hidden_act);
        ensure!(own.attention_bias, "the tower's attention_bias is false; vlft supports true");
        ensure!(own.swiglu_limit > 0.0, "the tower's swiglu_limit must be above 0");
        Ok(own)
    }
}

pub(super) struct Tower {
    patches: Patches,
    patch_embedding: Linear,
    blocks: Vec<Arc<dyn Block>>,
    norm: Norm,
    /// It takes no adapter, since its inputs are in another order than PEFT's.
    downsample: Slot<Weight>,
    downsample_bias: Slot<Tensor>,
    merger_projection: Linear,
    merger_norm: Norm,
    merger_mlp: GatedMlp,
}

impl Tower {
    /// `outputs` is the decoder's hidden size.
    pub(super) fn new(scope: &Scope, config: &Config, outputs: usize) -> Result<Self> {
        let config = TowerConfig::read(config, outputs)?;
        let TowerConfig { hidden_size: hidden, rms_norm_eps: eps, patch_size: side, spatial_merge_size: merge, .. } =
            config;
        let patches = Patches { side, merge, frames: config.temporal_patch_size };
        let activation = Activation::ClampedSilu(config.swiglu_limit);
        let mut heads = Heads::dividing(hidden, config.num_heads)?;
        heads.rope = Some(Rope::axial(heads.shape.head_dim, config.rope_theta));
        let blocks = (0..config.depth).map(|layer| scope.at("blocks").at(layer)).map(|scope| {
            let attention =
                FusedAttention::new(&scope.at("attn"), heads.clone()).with_head_norms(&scope.at("attn"), eps);
            let mlp =
                GatedMlp::new(&scope.at("mlp"), hidden, config.intermediate_size, true).with_activation(activation);
            let norms = ["norm1", "norm2"].map(|name| Norm::rms(&scope.at(name), hidden, eps));
            PreNormBlock::with_norms(norms, Box::new(attention), Box::new(mlp))
        });
        let merger = scope.at("merger");
        let kernel = [outputs, hidden, merge, merge];
        Ok(Self {
            patches,
            patch_embedding: Linear::over_patches(
                &scope.at("patch_embed.proj"),
                &[3, patches.frames, side, side],
                hidden,
                true,
            ),
            blocks: blocks.collect(),
            norm: Norm::rms(&scope.at("post_layernorm"), hidden, eps),
            downsample: scope.at("downsample.weight").declare(&kernel, Role::Plain, Destination::ChannelsLast),
            downsample_bias: scope.at("downsample.bias").vector(outputs),
            merger_projection: Linear::new(&merger.at("proj"), outputs, outputs, false),
            merger_norm: Norm::layer(&merger.at("post_projection_norm"), outputs, MERGER_EPS),
            merger_mlp: GatedMlp::new(&merger, outputs, config.projection_intermediate_size, false)
                .with_activation(activation),
        })
    }
}

impl VisionEncoder for Tower {
    fn patches(&self) -> Patches {
        self.patches
    }

    fn forward(&self, pass: &Pass, patches: &Var, grids: &[[usize; 2]]) -> Result<Vec<Var>> {
        let tape = pass.tape;
        let sequences =
            Rc::new(Sequences::bidirectional(patch_counts(self.patches, grids), patch_positions(self.patches, grids)));
        let mut x = self.patch_embedding.forward(tape, patches)?;
        for block in &self.blocks {
            x = pass.run_tower_block(block, &sequences, x)?;
        }
        x = tape.join_rows(&self.norm.forward(tape, &x)?, self.patches.merge.pow(2))?;
        let bias = Some(self.downsample_bias.loaded()?);
        x = tape.linear(&x, ops::Linear { bias, ..ops::Linear::new(self.downsample.loaded()?) })?;
        x = self.merger_norm.forward(tape, &self.merger_projection.forward(tape, &x)?)?;
        Ok(vec![self.merger_mlp.forward(tape, tape.activate(&x, Activation::Gelu)?, None)?])
    }
}
