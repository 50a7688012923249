//! Qwen3.5 and its successors, dense and MoE: Gated DeltaNet in most layers, and gated attention in the others.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::tower::DeepStackTower;
use super::{LANGUAGE, VISION, processor};
use crate::config::{Config, ensure_sizes};
use crate::decoder::Decoder;
use crate::families::Network;
use crate::layers::{
    Block, DeltaNetConfig, Experts, ExpertsConfig, FeedForward, GatedDeltaNet, GatedMlp, Heads, Mixer, Norm, Rope,
    SelfAttention,
};
use crate::registry::{Component, Registry, Scope};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    LinearAttention,
    FullAttention,
}

#[derive(Deserialize)]
struct HybridConfig {
    #[serde(flatten)]
    delta_net: DeltaNetConfig,
    layer_types: Option<Vec<LayerType>>,
    /// Counts where there are no `layer_types`.
    full_attention_interval: usize,
}

#[derive(Deserialize)]
struct SparseConfig {
    #[serde(flatten)]
    experts: ExpertsConfig,
    shared_expert_intermediate_size: usize,
}

impl HybridConfig {
    fn layer_type(&self, layer: usize) -> LayerType {
        match &self.layer_types {
            Some(types) => types[layer],
            None if (layer + 1).is_multiple_of(self.full_attention_interval) => LayerType::FullAttention,
            None => LayerType::LinearAttention,
        }
    }
}

pub(in crate::families) fn build_dense(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    build(config, registry, None)
}

pub(in crate::families) fn build_sparse(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let sparse: SparseConfig = config.more_text(json!({}))?;
    ensure_sizes!(sparse, shared_expert_intermediate_size);
    build(config, registry, Some(sparse))
}

fn build(config: &Config, registry: &RefCell<Registry>, sparse: Option<SparseConfig>) -> Result<Network> {
    let text = config.text(json!({
        "rms_norm_eps": 1e-6, "head_dim": 256, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
        "mrope_interleaved": true,
    }))?;
    let hybrid: HybridConfig = config.more_text(json!({"full_attention_interval": 4}))?;
    ensure_sizes!(hybrid, full_attention_interval);
    let layers = text.num_hidden_layers;
    ensure!(hybrid.layer_types.iter().all(|all| all.len() == layers), "layer_types must name all {layers} layers");

    let tower = DeepStackTower::new(&Scope::new(registry, Component::Vision, VISION), config, &text)?;
    let scope = Scope::new(registry, Component::Language, LANGUAGE);
    let width = text.hidden_size;
    let eps = text.rms_norm_eps;
    let decoder = Decoder::new(&scope, &text, Rope::interleaved(&text)?, Norm::zero_centred, |scope, layer, norms| {
        let linear = scope.at("linear_attn");
        let full = scope.at("self_attn");
        let mlp = scope.at("mlp");
        let mixer: Box<dyn Mixer> = match hybrid.layer_type(layer) {
            LayerType::LinearAttention => Box::new(GatedDeltaNet::new(&linear, width, hybrid.delta_net.heads()?, eps)),
            LayerType::FullAttention => {
                let attention = SelfAttention::gated(&full, width, Heads::of_decoder(&text), text.attention_bias);
                Box::new(attention.with_head_norms(&full, Norm::zero_centred, eps))
            }
        };
        let feed_forward: Box<dyn FeedForward> = match &sparse {
            Some(SparseConfig { experts, shared_expert_intermediate_size: inner }) => {
                Box::new(Experts::new(&mlp, width, experts)?.with_shared_expert(&mlp, *inner))
            }
            None => Box::new(GatedMlp::new(&mlp, width, text.intermediate_size()?, false)),
        };
        Ok(Block::of(norms, mixer, feed_forward))
    })?;
    Ok(Network {
        decoder,
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: super::tokenizer::ALWAYS_QWEN3_5,
        default_targets: &["q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"],
        renamed_prefixes: &super::MLX_NAMES,
        // The draft layer for speculative decoding.
        ignored_modules: &["mtp"],
    })
}
