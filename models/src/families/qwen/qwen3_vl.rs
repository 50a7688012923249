//! Qwen3-VL, dense and MoE: interleaved M-RoPE, QK-norm and DeepStack.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use vlft_data::Coordinates;

use super::tower::DeepStackTower;
use super::{LANGUAGE, VISION, processor};
use crate::config::Config;
use crate::families::{ATTENTION, Network};
use crate::language::Decoder;
use crate::layers::{
    AttentionOptions, Block, Context, Experts, ExpertsConfig, FeedForward, GatedMlp, Heads, HiddenStates, Norm,
    PreNormBlock, Rope, SelfAttention,
};
use crate::registry::{Place, Registry, Scope};
use crate::vision::VisionEncoder;

#[derive(Deserialize)]
struct MoeConfig {
    #[serde(flatten)]
    experts: ExpertsConfig,
    decoder_sparse_step: usize,
    mlp_only_layers: Vec<usize>,
}

impl MoeConfig {
    fn has_experts(&self, layer: usize) -> bool {
        !self.mlp_only_layers.contains(&layer) && (layer + 1).is_multiple_of(self.decoder_sparse_step)
    }
}

/// DeepStack: a block that first adds one level of the tower's intermediate features to the image tokens.
struct DeepStackBlock {
    level: usize,
    block: Arc<dyn Block>,
}

impl Block for DeepStackBlock {
    fn forward(&self, context: &Context, mut states: HiddenStates) -> Result<HiddenStates> {
        // A decode step has no image tokens, and so no features.
        if let Some(features) = states.extra.remove(&Decoder::image_features(self.level)) {
            let starts = Vec::from_iter(context.sequences.tile_rows.iter().map(|rows| rows.start));
            states.x = context.tape.add_rows(&states.x, &starts, &features)?;
        }
        self.block.forward(context, states)
    }
}

pub(in crate::families) fn build_dense(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    build(config, registry, None)
}

pub(in crate::families) fn build_moe(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    build(config, registry, Some(config.more_text(json!({"decoder_sparse_step": 1, "mlp_only_layers": []}))?))
}

fn build(config: &Config, registry: &RefCell<Registry>, moe: Option<MoeConfig>) -> Result<Network> {
    let text = config.text(json!({
        "rms_norm_eps": 1e-6, "rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": true,
    }))?;
    let tower = DeepStackTower::new(&Scope::new(registry, Place::Vision, VISION), config, &text)?;
    let scope = Scope::new(registry, Place::Embedding, LANGUAGE);
    let rope = Rope::interleaved(&text)?;
    let head_norms = Some((Norm::rms as _, text.rms_norm_eps));
    let options = AttentionOptions { head_norms, ..AttentionOptions::with_bias(text.attention_bias) };
    let decoder = Decoder::new(&scope, &text, &rope, Norm::rms, |scope, layer| {
        let attention =
            SelfAttention::new(&scope.at("self_attn"), text.hidden_size, Heads::of_decoder(&text, &rope), options);
        let mlp: Box<dyn FeedForward> = match moe.as_ref().filter(|moe| moe.has_experts(layer)) {
            Some(moe) => Box::new(Experts::new(&scope.at("mlp"), text.hidden_size, &moe.experts)?),
            None => Box::new(GatedMlp::new(&scope.at("mlp"), text.hidden_size, text.intermediate_size()?, false)),
        };
        let block = PreNormBlock::of_decoder(scope, &text, Norm::rms, Box::new(attention), mlp);
        Ok(if (1..tower.levels()).contains(&layer) { Arc::new(DeepStackBlock { level: layer, block }) } else { block })
    })?;
    Ok(Network {
        decoder: Box::new(decoder),
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: super::tokenizer::FROM_CONFIG,
        grounding: super::tokenizer::grounding(Coordinates::Thousandths),
        reasoning_tags: None,
        default_targets: ATTENTION,
        renamed_prefixes: &[],
        ignored_modules: &[],
    })
}
