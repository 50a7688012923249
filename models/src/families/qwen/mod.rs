//! The Qwen families, and what their towers share.

mod processor;
pub(super) mod qwen2_5_vl;
pub(super) mod qwen3_5;
pub(super) mod qwen3_vl;
mod tokenizer;
mod tower;

use anyhow::{Result, ensure};
use serde::Deserialize;
use vlft_data::image::Patches;

use crate::config::{TextConfig, ensure_sizes};
use crate::layers::{Heads, Linear, Rope};
use crate::registry::Scope;

const LANGUAGE: &str = "model.language_model";
const VISION: &str = "model.visual";
/// The towers' norms take no epsilon from the config.
const TOWER_EPS: f32 = 1e-6;

#[derive(Deserialize)]
struct TowerConfig {
    depth: usize,
    hidden_size: usize,
    intermediate_size: usize,
    out_hidden_size: usize,
    num_heads: usize,
    hidden_act: String,
    patch_size: usize,
    spatial_merge_size: usize,
    temporal_patch_size: usize,
    rope_theta: f32,
}

impl TowerConfig {
    /// Checks the settings, and returns the attention heads that they describe.
    fn heads(&self, text: &TextConfig) -> Result<Heads> {
        ensure_sizes!(self, depth, hidden_size, intermediate_size, num_heads);
        ensure_sizes!(self, patch_size, spatial_merge_size, temporal_patch_size);
        ensure!(self.out_hidden_size == text.hidden_size, "out_hidden_size must be the language model's hidden_size");
        let mut heads = Heads::dividing(self.hidden_size, self.num_heads)?;
        ensure!(heads.shape.head_dim.is_multiple_of(4), "the tower's head size must be a multiple of 4");
        heads.rope = Some(Rope::axial(heads.shape.head_dim, self.rope_theta));
        Ok(heads)
    }

    fn patches(&self) -> Patches {
        Patches { side: self.patch_size, merge: self.spatial_merge_size, frames: self.temporal_patch_size }
    }

    fn patch_embedding(&self, scope: &Scope, bias: bool) -> Linear {
        let kernel = [3, self.temporal_patch_size, self.patch_size, self.patch_size];
        Linear::over_patches(&scope.at("patch_embed.proj"), &kernel, self.hidden_size, bias)
    }

    /// The sizes of a merger's MLP. Its input and its hidden layer are as wide as a token's patches concatenated.
    fn merger_sizes(&self) -> [usize; 3] {
        let joined = self.hidden_size * self.spatial_merge_size.pow(2);
        [joined, joined, self.out_hidden_size]
    }
}
