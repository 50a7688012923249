//! Qwen3-VL, dense and MoE: interleaved M-RoPE, and normalized heads.

use std::cell::RefCell;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::tower::DeepStackTower;
use super::{LANGUAGE, VISION, processor};
use crate::config::Config;
use crate::decoder::Decoder;
use crate::families::{ATTENTION, Network};
use crate::layers::{Block, Experts, ExpertsConfig, GatedMlp, Heads, Norm, Rope, SelfAttention};
use crate::registry::{Component, Registry, Scope};

#[derive(Deserialize)]
struct SparseConfig {
    #[serde(flatten)]
    experts: ExpertsConfig,
    decoder_sparse_step: usize,
    mlp_only_layers: Vec<usize>,
}

impl SparseConfig {
    fn has_experts(&self, layer: usize) -> bool {
        !self.mlp_only_layers.contains(&layer) && (layer + 1).is_multiple_of(self.decoder_sparse_step)
    }
}

pub(in crate::families) fn build_dense(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    build(config, registry, None)
}

pub(in crate::families) fn build_sparse(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    build(config, registry, Some(config.more_text(json!({"decoder_sparse_step": 1, "mlp_only_layers": []}))?))
}

fn build(config: &Config, registry: &RefCell<Registry>, sparse: Option<SparseConfig>) -> Result<Network> {
    let text = config.text(json!({
        "rms_norm_eps": 1e-6, "rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": true,
    }))?;
    let tower = DeepStackTower::new(&Scope::new(registry, Component::Vision, VISION), config, &text)?;
    let scope = Scope::new(registry, Component::Language, LANGUAGE);
    let width = text.hidden_size;
    let decoder = Decoder::new(&scope, &text, Rope::interleaved(&text)?, Norm::rms, |scope, layer, norms| {
        let attention_scope = scope.at("self_attn");
        let mlp = scope.at("mlp");
        let attention =
            SelfAttention::new(&attention_scope, width, Heads::of_decoder(&text), "o_proj", [text.attention_bias; 2])
                .with_head_norms(&attention_scope, Norm::rms, text.rms_norm_eps);
        Ok(match sparse.as_ref().filter(|sparse| sparse.has_experts(layer)) {
            Some(sparse) => Block::new(norms, attention, Experts::new(&mlp, width, &sparse.experts)?),
            None => Block::new(norms, attention, GatedMlp::new(&mlp, width, text.intermediate_size()?, false)),
        })
    })?;
    Ok(Network {
        decoder,
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: super::tokenizer::FROM_CONFIG,
        default_targets: ATTENTION,
        renamed_prefixes: &super::MLX_NAMES,
        ignored_modules: &[],
    })
}
