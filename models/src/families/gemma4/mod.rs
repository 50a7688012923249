//! Gemma 4, dense and MoE: sliding and full attention, a norm on both sides of each sublayer, and in the smaller
//! models shared keys and an embedding for each layer.

mod attention;
mod block;
mod config;
mod decoder;
mod experts;
mod per_layer;
mod processor;
mod projection;
mod tower;

use std::cell::RefCell;

use anyhow::Result;
use vlft_data::ReasoningTags;

use super::{ATTENTION, Network};
use crate::config::Config;
use crate::registry::{Place, Registry, Scope};
use config::DecoderConfig;
use decoder::GemmaDecoder;
use tower::Tower;

pub(super) fn build(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let text = DecoderConfig::read(config)?;
    let tower =
        Tower::new(&Scope::new(registry, Place::Vision, "model.vision_tower"), config, text.common.hidden_size)?;
    let decoder = GemmaDecoder::new(&Scope::new(registry, Place::Embedding, "model.language_model"), &text)?;
    Ok(Network {
        decoder: Box::new(decoder),
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: Default::default(),
        grounding: Default::default(),
        reasoning_tags: Some(ReasoningTags { open: "<|channel>", title: "thought\n", close: "<channel|>" }),
        default_targets: ATTENTION,
        renamed_prefixes: &[],
        ignored_modules: &["audio_tower", "embed_audio"],
    })
}
