//! The families, and the registry that finds one by its `model_type`.

mod gemma4;
mod glm5_next;
mod qwen;
mod smolvlm;

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Result, bail};
use vlft_data::{Grounding, ImageProcessor, ReasoningTags, TokenizerSpec};

use crate::config::Config;
use crate::language::LanguageModel;
use crate::registry::Registry;
use crate::vision::VisionEncoder;

/// What a family builds.
pub(crate) struct Network {
    pub(crate) decoder: Box<dyn LanguageModel>,
    pub(crate) tower: Box<dyn VisionEncoder>,
    pub(crate) image_token: u32,
    pub(crate) image_processor: ReadImageProcessor,
    pub(crate) tokenizer: TokenizerSpec,
    pub(crate) grounding: Grounding,
    /// `None` for `<think>` and `</think>`.
    pub(crate) reasoning_tags: Option<ReasoningTags>,
    /// `lora.targets`, where it is not set.
    pub(crate) default_targets: &'static [&'static str],
    /// See [`vlft_weights::Schema`].
    pub(crate) renamed_prefixes: &'static [(&'static str, &'static str)],
    pub(crate) ignored_modules: &'static [&'static str],
}

/// Reads the settings in a model's folder, and checks that they suit the tower.
type ReadImageProcessor = fn(&Path, &dyn VisionEncoder) -> Result<Box<dyn ImageProcessor>>;
type Build = fn(&Config, &RefCell<Registry>) -> Result<Network>;

const ATTENTION: &[&str] = &["q_proj", "k_proj", "v_proj", "o_proj"];

/// By `model_type`.
const FAMILIES: [(&str, Build); 9] = [
    ("qwen2_5_vl", qwen::qwen2_5_vl::build),
    ("qwen3_vl", qwen::qwen3_vl::build_dense),
    ("qwen3_vl_moe", qwen::qwen3_vl::build_moe),
    ("qwen3_5", qwen::qwen3_5::build_dense),
    ("qwen3_5_moe", qwen::qwen3_5::build_moe),
    ("idefics3", smolvlm::build),
    ("smolvlm", smolvlm::build),
    ("gemma4", gemma4::build),
    ("glm5_next", glm5_next::build),
];

pub(crate) fn is_known(model_type: &str) -> bool {
    FAMILIES.iter().any(|(name, _)| *name == model_type)
}

pub(crate) fn build(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let model_type = &config.0["model_type"];
    match FAMILIES.iter().find(|(name, _)| model_type == name) {
        Some((_, build)) => build(config, registry),
        None => bail!("model_type is {model_type}; vlft trains {}", FAMILIES.map(|(name, _)| name).join(", ")),
    }
}
