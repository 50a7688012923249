//! Qwen2.5-VL: sectioned M-RoPE, and a tower whose blocks mostly attend within windows.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::Patches;
use vlft_ops::{Activation, RowIndex, Var};

use super::{LANGUAGE, TOWER_EPS, TowerConfig, VISION, processor};
use crate::Pass;
use crate::config::{Config, TextConfig};
use crate::decoder::Decoder;
use crate::families::{ATTENTION, Network};
use crate::layers::{
    Block, FeedForward, FusedAttention, GatedMlp, Heads, Linear, Mlp, Norm, Rope, SelfAttention, Sequences,
};
use crate::registry::{Component, Registry, Scope};
use crate::vision::{VisionEncoder, axial_angles};

/// The published files, and what transformers saves by default, have the names of before its version 4.52.
const RENAMED: &[(&str, &str)] = &[
    ("visual.", "model.visual."),
    ("model.layers.", "model.language_model.layers."),
    ("model.embed_tokens.", "model.language_model.embed_tokens."),
    ("model.norm.", "model.language_model.norm."),
    super::MLX_NAMES[0],
    super::MLX_NAMES[1],
    super::MLX_NAMES[2],
];

pub(in crate::families) fn build(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let text = config.text(json!({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "mrope_section": [16, 24, 24]}))?;
    let tower = WindowTower::new(&Scope::new(registry, Component::Vision, VISION), config, &text)?;
    let scope = Scope::new(registry, Component::Language, LANGUAGE);
    let width = text.hidden_size;
    let decoder = Decoder::new(&scope, &text, Rope::sectioned(&text)?, Norm::rms, |scope, _, norms| {
        let attention =
            SelfAttention::new(&scope.at("self_attn"), width, Heads::of_decoder(&text), "o_proj", [true, false]);
        Ok(Block::new(norms, attention, GatedMlp::new(&scope.at("mlp"), width, text.intermediate_size()?, false)))
    })?;
    Ok(Network {
        decoder,
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: super::tokenizer::FROM_CONFIG,
        default_targets: ATTENTION,
        renamed_prefixes: RENAMED,
        ignored_modules: &[],
    })
}

#[derive(Deserialize)]
struct WindowConfig {
    #[serde(flatten)]
    tower: TowerConfig,
    /// In pixels.
    window_size: usize,
    fullatt_block_indexes: Vec<usize>,
}

struct WindowTower {
    config: WindowConfig,
    head_size: usize,
    patch_embedding: Linear,
    blocks: Vec<Arc<Block>>,
    merger_norm: Norm,
    merger: Mlp,
}

impl WindowTower {
    fn new(scope: &Scope, config: &Config, text: &TextConfig) -> Result<Self> {
        let config: WindowConfig = config.vision(json!({
            "depth": 32, "hidden_act": "silu", "intermediate_size": 3420, "num_heads": 16, "patch_size": 14,
            "spatial_merge_size": 2, "temporal_patch_size": 2, "window_size": 112, "out_hidden_size": 3584,
            "fullatt_block_indexes": [7, 15, 23, 31], "rope_theta": 1e4,
        }))?;
        let tower = &config.tower;
        let heads = config.tower.check(text)?;
        ensure!(tower.hidden_act == "silu", "the tower's hidden_act is {:?}; vlft supports silu", tower.hidden_act);
        ensure!(config.window_size >= tower.patches().token_side(), "window_size must hold a token");
        let norm = |scope: Scope| Norm::rms(&scope, tower.hidden_size, TOWER_EPS);
        let blocks = (0..tower.depth).map(|layer| scope.at("blocks").at(layer)).map(|scope| {
            let mlp = GatedMlp::new(&scope.at("mlp"), tower.hidden_size, tower.intermediate_size, true);
            Block::new(
                ["norm1", "norm2"].map(|name| norm(scope.at(name))),
                FusedAttention::new(&scope.at("attn"), heads),
                mlp,
            )
        });
        Ok(Self {
            head_size: heads.size,
            patch_embedding: tower.patch_embedding(scope, false),
            blocks: blocks.collect(),
            merger_norm: norm(scope.at("merger.ln_q")),
            merger: Mlp::new(&scope.at("merger.mlp"), ["0", "2"], tower.merger_widths(), Activation::Gelu),
            config,
        })
    }
}

impl VisionEncoder for WindowTower {
    fn patches(&self) -> Patches {
        self.config.tower.patches()
    }

    fn blocks(&self) -> &[Arc<Block>] {
        &self.blocks
    }

    /// The tokens are sorted by window, so that each window is a sequence, and are put back at the end.
    fn forward(&self, pass: &Pass, patches: &Var, grid: [usize; 2]) -> Result<Vec<Var>> {
        let tape = pass.tape;
        let engine = pass.tape.engine();
        let per_token = self.patches().merge.pow(2);
        let side = self.config.window_size / self.patches().token_side();
        let window = |&token: &usize| (token / grid[1] / side, token % grid[1] / side);
        let mut tokens: Vec<_> = (0..grid[0] * grid[1]).collect();
        tokens.sort_by_key(window);
        let order: Vec<_> = tokens.iter().flat_map(|token| token * per_token..(token + 1) * per_token).collect();

        let places: Vec<_> = self.patches().places(grid).collect();
        let angles = axial_angles(
            engine,
            order.iter().map(|&patch| places[patch]),
            self.head_size,
            self.config.tower.rope_theta,
        )?;
        let lengths = tokens.chunk_by(|a, b| window(a) == window(b)).map(|window| window.len() * per_token);
        let windows = Arc::new(Sequences::bidirectional(lengths, Some(angles.clone())));
        let whole = Arc::new(Sequences::bidirectional([order.len()], Some(angles)));

        let mut x = self.patch_embedding.forward(tape, &tape.select_rows(patches, &RowIndex::new(engine, order)?)?)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            let sequences = if self.config.fullatt_block_indexes.contains(&layer) { &whole } else { &windows };
            x = block.run(tape, x, sequences, pass.recomputed_layers > 0)?;
        }
        let x = self.merger.forward(tape, &tape.join_rows(&self.merger_norm.forward(tape, &x)?, per_token)?, None)?;
        let mut back: Vec<_> = (0..tokens.len()).collect();
        back.sort_by_key(|&row| tokens[row]);
        Ok(vec![tape.select_rows(&x, &RowIndex::new(engine, back)?)?])
    }
}
