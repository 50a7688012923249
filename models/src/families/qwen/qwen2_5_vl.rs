//! Qwen2.5-VL: sectioned M-RoPE, and a tower whose blocks mostly attend within windows.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::Coordinates;
use vlft_data::image::Patches;
use vlft_ops::{Activation, RowIndex, Var};

use super::{LANGUAGE, TOWER_EPS, TowerConfig, VISION, processor};
use crate::config::{Config, TextConfig};
use crate::families::{ATTENTION, Network};
use crate::language::Decoder;
use crate::layers::{
    AttentionOptions, Block, FusedAttention, GatedMlp, Heads, Linear, Mlp, Norm, Pass, PreNormBlock, Rope,
    SelfAttention, Sequences,
};
use crate::registry::{Place, Registry, Scope};
use crate::vision::{VisionEncoder, patch_counts, patch_positions};

/// The published files, and what transformers saves by default, use the names from before transformers 4.52.
const RENAMED: &[(&str, &str)] = &[
    ("visual.", "model.visual."),
    ("model.layers.", "model.language_model.layers."),
    ("model.embed_tokens.", "model.language_model.embed_tokens."),
    ("model.norm.", "model.language_model.norm."),
];

pub(in crate::families) fn build(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let mut text = config.text(json!({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "mrope_section": [16, 24, 24]}))?;
    // Some versions of transformers saved the right value only in `text_config`.
    text.tie_word_embeddings |= config.0["text_config"]["tie_word_embeddings"] == true;
    let tower = WindowTower::new(&Scope::new(registry, Place::Vision, VISION), config, &text)?;
    let scope = Scope::new(registry, Place::Embedding, LANGUAGE);
    let rope = Rope::sectioned(&text)?;
    let options = AttentionOptions { qkv_bias: true, ..AttentionOptions::default() };
    let decoder = Decoder::new(&scope, &text, &rope, Norm::rms, |scope, _| {
        let attention =
            SelfAttention::new(&scope.at("self_attn"), text.hidden_size, Heads::of_decoder(&text, &rope), options);
        let mlp = GatedMlp::new(&scope.at("mlp"), text.hidden_size, text.intermediate_size()?, false);
        Ok(PreNormBlock::of_decoder(scope, &text, Norm::rms, Box::new(attention), Box::new(mlp)))
    })?;
    let token_side = tower.patches().token_side();
    Ok(Network {
        decoder: Box::new(decoder),
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: super::tokenizer::FROM_CONFIG,
        grounding: super::tokenizer::grounding(Coordinates::ResizedPixels { token_side }),
        reasoning_tags: None,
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
    patch_embedding: Linear,
    blocks: Vec<Arc<dyn Block>>,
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
        let heads = tower.heads(text)?;
        ensure!(tower.hidden_act == "silu", "the tower's hidden_act is {:?}; vlft supports silu", tower.hidden_act);
        ensure!(
            config.window_size >= tower.patches().token_side(),
            "window_size must be at least the side of one image token"
        );
        let norm = |scope: Scope| Norm::rms(&scope, tower.hidden_size, TOWER_EPS);
        let blocks = (0..tower.depth).map(|layer| scope.at("blocks").at(layer)).map(|scope| {
            let mlp = GatedMlp::new(&scope.at("mlp"), tower.hidden_size, tower.intermediate_size, true);
            let attention = FusedAttention::new(&scope.at("attn"), heads.clone());
            PreNormBlock::with_norms(
                ["norm1", "norm2"].map(|name| norm(scope.at(name))),
                Box::new(attention),
                Box::new(mlp),
            )
        });
        Ok(Self {
            patch_embedding: tower.patch_embedding(scope, false),
            blocks: blocks.collect(),
            merger_norm: norm(scope.at("merger.ln_q")),
            merger: Mlp::new(&scope.at("merger.mlp"), ["0", "2"], tower.merger_sizes(), Activation::Gelu),
            config,
        })
    }
}

impl VisionEncoder for WindowTower {
    fn patches(&self) -> Patches {
        self.config.tower.patches()
    }

    /// The tokens are sorted by window, so that each window is a sequence. The output has their original order.
    fn forward(&self, pass: &Pass, patches: &Var, grids: &[[usize; 2]]) -> Result<Vec<Var>> {
        let tape = pass.tape;
        let engine = pass.tape.engine();
        let per_token = self.patches().merge.pow(2);
        let side = self.config.window_size / self.patches().token_side();
        // Each token's window: its tile, and the window's row and column there.
        let mut windows = Vec::new();
        for (tile, &[rows, cols]) in grids.iter().enumerate() {
            windows.extend((0..rows * cols).map(|token| [tile, token / cols / side, token % cols / side]));
        }
        let window = |&token: &usize| windows[token];
        let mut tokens: Vec<_> = (0..windows.len()).collect();
        tokens.sort_by_key(window);
        let order: Vec<_> = tokens.iter().flat_map(|token| token * per_token..(token + 1) * per_token).collect();

        let positions = patch_positions(self.patches(), grids);
        let positions = order.iter().map(|&patch| positions[patch]).collect();
        let whole = Rc::new(Sequences::bidirectional(patch_counts(self.patches(), grids), positions));
        let lengths = tokens.chunk_by(|a, b| window(a) == window(b)).map(|window| window.len() * per_token);
        let windows = Rc::new(whole.with_lengths(lengths));

        let mut x = self.patch_embedding.forward(tape, &tape.select_rows(patches, &RowIndex::new(engine, order)?)?)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            let sequences = if self.config.fullatt_block_indexes.contains(&layer) { &whole } else { &windows };
            x = pass.run_tower_block(block, sequences, x)?;
        }
        let x = self.merger.forward(tape, &tape.join_rows(&self.merger_norm.forward(tape, &x)?, per_token)?, None)?;
        let mut unsorted: Vec<_> = (0..tokens.len()).collect();
        unsorted.sort_by_key(|&row| tokens[row]);
        Ok(vec![tape.select_rows(&x, &RowIndex::new(engine, unsorted)?)?])
    }
}
