//! GLM-5.3-Flash: four residual streams, a delta rule with a decay for each channel in most layers, sparse latent
//! attention in the others, and no positional encoding.

mod block;
mod config;
mod decoder;
mod delta_attention;
mod experts;
mod indexer;
mod latent_attention;
mod processor;
mod tower;

use std::cell::RefCell;

use anyhow::Result;

use super::Network;
use crate::config::Config;
use crate::registry::{Place, Registry, Scope};
use config::DecoderConfig;
use decoder::StreamsDecoder;
use tower::Tower;

/// transformers renames these as it loads them.
const RENAMED: &[(&str, &str)] = &[
    (".hc_attn_", ".attn_hc."),
    (".hc_ffn_", ".ffn_hc."),
    (".self_attn.f_", ".self_attn.forget_gate.f_"),
    (".self_attn.A_log", ".self_attn.forget_gate.A_log"),
    (".self_attn.dt_bias", ".self_attn.forget_gate.dt_bias"),
];

const ATTENTION: &[&str] =
    &["q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"];

pub(super) fn build(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let text = DecoderConfig::read(config)?;
    let tower = Tower::new(&Scope::new(registry, Place::Vision, "model.visual"), config, text.common.hidden_size)?;
    let decoder = StreamsDecoder::new(&Scope::new(registry, Place::Embedding, "model.language_model"), &text)?;
    Ok(Network {
        decoder: Box::new(decoder),
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: Default::default(),
        grounding: Default::default(),
        reasoning_tags: None,
        default_targets: ATTENTION,
        renamed_prefixes: RENAMED,
        ignored_modules: &[],
    })
}
