//! Edits a merged model's processor, template and generation files, so that servers run it as the adapter was scored.

use std::fs;

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::{Staging, files};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageSize {
    MaxPixels(u32),
    LongestEdge(u32),
    /// The budget of tokens that every image is scaled to.
    SoftTokens(u32),
    /// The most tokens that an image is left with.
    MostTokens(u32),
}

/// A setting that is None stays as the base has it.
#[derive(Default)]
pub struct InferenceFiles {
    pub image_size: Option<ImageSize>,
    pub chat_template: Option<String>,
    /// If set, decoding becomes greedy, and unless the list is empty it replaces the base's `eos_token_id`.
    pub stop_tokens: Option<Vec<u32>>,
    /// The name and the contents of one more file to write.
    pub record: Option<(&'static str, Value)>,
}

impl InferenceFiles {
    /// The base's files must already have been copied to `staging`.
    pub(super) fn write(&self, staging: &Staging) -> Result<()> {
        self.image_size.iter().try_for_each(|&size| set_image_size(size, staging))?;
        self.chat_template.iter().try_for_each(|source| set_chat_template(source, staging))?;
        self.stop_tokens.iter().try_for_each(|tokens| decode_greedily(tokens, staging))?;
        self.record.iter().try_for_each(|(name, value)| files::write_json(&staging.path(name), value))
    }

    /// vLLM takes a budget of tokens from config.json, and not from the image processor.
    pub(super) fn edit_config(&self, config: &mut Value) {
        if let Some(ImageSize::SoftTokens(tokens)) = self.image_size {
            let keys = ["/vision_soft_tokens_per_image", "/vision_config/default_output_length"];
            keys.iter().for_each(|key| config.pointer_mut(key).into_iter().for_each(|value| *value = tokens.into()));
        }
    }
}

/// Loaders look for the template in four files, in different orders. So only chat_template.jinja keeps one.
fn set_chat_template(source: &str, staging: &Staging) -> Result<()> {
    let legacy = staging.path("chat_template.json");
    if legacy.exists() {
        fs::remove_file(legacy)?;
    }
    let paths = ["processor_config.json", "tokenizer_config.json"].map(|name| staging.path(name));
    for path in paths.iter().filter(|path| path.exists()) {
        let mut settings: Map<String, Value> = files::read_json(path)?;
        if settings.shift_remove("chat_template").is_some() {
            files::write_json(path, &settings)?;
        }
    }
    files::write(&staging.path("chat_template.jinja"), source.as_bytes())
}

/// Keeps only the special tokens of the base's generation settings.
fn decode_greedily(stop_tokens: &[u32], staging: &Staging) -> Result<()> {
    let path = staging.path("generation_config.json");
    let mut settings: Map<String, Value> = if path.exists() { files::read_json(&path)? } else { Map::new() };
    settings.retain(|key, _| ["bos_token_id", "eos_token_id", "pad_token_id"].contains(&key.as_str()));
    if !stop_tokens.is_empty() {
        settings.insert("eos_token_id".into(), json!(stop_tokens));
    }
    // transformers reads `do_sample`, and vLLM only `temperature`.
    settings.extend([("do_sample".into(), json!(false)), ("temperature".into(), json!(0.0))]);
    files::write_json(&path, &settings)
}

/// Versions of transformers keep the image size in different files and keys. Every one that exists is set.
fn set_image_size(size: ImageSize, staging: &Staging) -> Result<()> {
    for (name, pointer) in [("preprocessor_config.json", ""), ("processor_config.json", "/image_processor")] {
        let path = staging.path(name);
        let original: Value = if path.exists() { files::read_json(&path)? } else { continue };
        let mut file = original.clone();
        let Some(settings) = file.pointer_mut(pointer).filter(|settings| settings.is_object()) else { continue };
        let (limit, keys): (_, &[_]) = match size {
            ImageSize::MaxPixels(area) => (area, &["/max_pixels", "/size/max_pixels", "/size/longest_edge"]),
            ImageSize::LongestEdge(side) => (side, &["/size/longest_edge"]),
            ImageSize::SoftTokens(tokens) => (tokens, &["/max_soft_tokens"]),
            ImageSize::MostTokens(tokens) => (tokens, &["/max_image_tokens"]),
        };
        let mut is_set = false;
        for key in keys {
            if let Some(value) = settings.pointer_mut(key).filter(|value| !value.is_null()) {
                *value = limit.into();
                is_set = true;
            }
        }
        match size {
            _ if is_set => {}
            ImageSize::MaxPixels(area) => settings["max_pixels"] = area.into(),
            ImageSize::LongestEdge(side) => settings["size"] = json!({"longest_edge": side}),
            ImageSize::SoftTokens(tokens) => settings["max_soft_tokens"] = tokens.into(),
            ImageSize::MostTokens(tokens) => settings["max_image_tokens"] = tokens.into(),
        }
        if file != original {
            files::write_json(&path, &file)?;
        }
    }
    Ok(())
}
