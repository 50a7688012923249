//! Makes a merged model's own files ask it as the adapter was trained and scored.

use std::fs;

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::files;
use crate::staging::Staging;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageSize {
    MaxPixels(u32),
    LongestEdge(u32),
}

/// What is absent stays as the base has it.
#[derive(Default)]
pub struct InferenceFiles {
    pub image_size: Option<ImageSize>,
    pub chat_template: Option<String>,
    /// Makes decoding greedy. Any of these that there are take the place of the base's.
    pub stop_tokens: Option<Vec<u32>>,
    /// One more file, by its name.
    pub record: Option<(&'static str, Value)>,
}

impl InferenceFiles {
    /// Over the copies of the base's.
    pub(super) fn write(&self, staging: &Staging) -> Result<()> {
        self.image_size.iter().try_for_each(|&size| set_image_size(size, staging))?;
        self.chat_template.iter().try_for_each(|source| set_chat_template(source, staging))?;
        self.stop_tokens.iter().try_for_each(|tokens| decode_greedily(tokens, staging))?;
        self.record.iter().try_for_each(|(name, value)| files::write_json(&staging.path(name), value))
    }
}

/// Loaders look in four places, and not in the same order. Only one is left.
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

/// Of the base's settings, only the special tokens stay.
fn decode_greedily(stop_tokens: &[u32], staging: &Staging) -> Result<()> {
    let path = staging.path("generation_config.json");
    let mut settings: Map<String, Value> = if path.exists() { files::read_json(&path)? } else { Map::new() };
    settings.retain(|key, _| ["bos_token_id", "eos_token_id", "pad_token_id"].contains(&key.as_str()));
    if !stop_tokens.is_empty() {
        settings.insert("eos_token_id".into(), json!(stop_tokens));
    }
    // transformers reads the first, and vLLM only the second.
    settings.extend([("do_sample".into(), json!(false)), ("temperature".into(), json!(0.0))]);
    files::write_json(&path, &settings)
}

/// transformers has kept the image settings in two files, and the limit under several keys. All that are there are set.
fn set_image_size(size: ImageSize, staging: &Staging) -> Result<()> {
    for (name, place) in [("preprocessor_config.json", ""), ("processor_config.json", "/image_processor")] {
        let path = staging.path(name);
        let original: Value = if path.exists() { files::read_json(&path)? } else { continue };
        let mut file = original.clone();
        let Some(settings) = file.pointer_mut(place).filter(|settings| settings.is_object()) else { continue };
        let (limit, keys): (_, &[_]) = match size {
            ImageSize::MaxPixels(area) => (area, &["/max_pixels", "/size/max_pixels", "/size/longest_edge"]),
            ImageSize::LongestEdge(side) => (side, &["/size/longest_edge"]),
        };
        let mut is_set = false;
        for key in keys {
            if let Some(value) = settings.pointer_mut(key).filter(|value| !value.is_null()) {
                (*value, is_set) = (limit.into(), true);
            }
        }
        match size {
            _ if is_set => {}
            ImageSize::MaxPixels(area) => settings["max_pixels"] = area.into(),
            ImageSize::LongestEdge(side) => settings["size"] = json!({"longest_edge": side}),
        }
        if file != original {
            files::write_json(&path, &file)?;
        }
    }
    Ok(())
}
