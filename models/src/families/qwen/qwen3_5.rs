//! Qwen3.5 and its successors, dense and MoE: Gated DeltaNet in most layers, and gated attention in the others.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::Coordinates;

use super::tower::DeepStackTower;
use super::{LANGUAGE, VISION, processor};
use crate::config::{Config, ensure_sizes};
use crate::families::Network;
use crate::language::Decoder;
use crate::layers::{
    AttentionOptions, DeltaNetConfig, Experts, ExpertsConfig, FeedForward, GatedDeltaNet, GatedMlp, Heads, Mixer, Norm,
    PreNormBlock, Rope, SelfAttention,
};
use crate::registry::{Place, Registry, Scope};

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
    /// Without `layer_types`, every n-th layer has full attention.
    full_attention_interval: usize,
}

#[derive(Deserialize)]
struct MoeConfig {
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

pub(in crate::families) fn build_moe(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let moe: MoeConfig = config.more_text(json!({}))?;
    ensure_sizes!(moe, shared_expert_intermediate_size);
    build(config, registry, Some(moe))
}

fn build(config: &Config, registry: &RefCell<Registry>, moe: Option<MoeConfig>) -> Result<Network> {
    let text = config.text(json!({
        "rms_norm_eps": 1e-6, "head_dim": 256, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
        "mrope_interleaved": true,
    }))?;
    let hybrid: HybridConfig = config.more_text(json!({"full_attention_interval": 4}))?;
    ensure_sizes!(hybrid, full_attention_interval);
    let layers = text.num_hidden_layers;
    ensure!(hybrid.layer_types.iter().all(|all| all.len() == layers), "layer_types must name all {layers} layers");

    let tower = DeepStackTower::new(&Scope::new(registry, Place::Vision, VISION), config, &text)?;
    let scope = Scope::new(registry, Place::Embedding, LANGUAGE);
    let hidden_size = text.hidden_size;
    let eps = text.rms_norm_eps;
    let rope = Rope::interleaved(&text)?;
    let head_norms = Some((Norm::zero_centred as _, eps));
    let options = AttentionOptions { head_norms, is_gated: true, ..AttentionOptions::with_bias(text.attention_bias) };
    let decoder = Decoder::new(&scope, &text, &rope, Norm::zero_centred, |scope, layer| {
        let mixer: Box<dyn Mixer> = match hybrid.layer_type(layer) {
            LayerType::LinearAttention => {
                Box::new(GatedDeltaNet::new(&scope.at("linear_attn"), hidden_size, hybrid.delta_net.heads()?, eps))
            }
            LayerType::FullAttention => Box::new(SelfAttention::new(
                &scope.at("self_attn"),
                hidden_size,
                Heads::of_decoder(&text, &rope),
                options,
            )),
        };
        let mlp = scope.at("mlp");
        let feed_forward: Box<dyn FeedForward> = match &moe {
            Some(MoeConfig { experts, shared_expert_intermediate_size: shared }) => {
                Box::new(Experts::new(&mlp, hidden_size, experts)?.with_shared_expert(&mlp, hidden_size, *shared))
            }
            None => Box::new(GatedMlp::new(&mlp, hidden_size, text.intermediate_size()?, false)),
        };
        Ok(PreNormBlock::of_decoder(scope, &text, Norm::zero_centred, mixer, feed_forward))
    })?;
    Ok(Network {
        decoder: Box::new(decoder),
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: super::tokenizer::ALWAYS_QWEN3_5,
        grounding: super::tokenizer::grounding(Coordinates::Thousandths),
        reasoning_tags: None,
        default_targets: &["q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"],
        renamed_prefixes: &[],
        // The draft layer for speculative decoding.
        ignored_modules: &["mtp"],
    })
}
