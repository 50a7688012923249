//! The layout of mlx-lm and mlx-vlm: `lora_a` [inputs, rank] and `lora_b` [rank, outputs], formerly `A` and `B`.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Contents, Keys, Update, by_suffix, mismatch, pair_keys};
use crate::Target;
use crate::names::leaf;
use crate::tensors::SafetensorsFile;

pub(crate) const WEIGHTS: &str = "adapters.safetensors";
pub(crate) const SUFFIXES: [&str; 2] = [".lora_a", ".lora_b"];

/// The attributes under which a LoRA layer keeps the layer that it wraps.
const WRAPPED: [&str; 3] = ["linear", "original_layer", "embedding"];

pub(super) fn factor(key: &str) -> Option<(&str, usize)> {
    by_suffix(key, &[SUFFIXES, [".A", ".B"]])
}

pub(super) fn read(file: &SafetensorsFile, config: &Value) -> Result<Contents> {
    let kind = config["fine_tune_type"].as_str().unwrap_or("lora");
    ensure!(kind == "lora", "adapter_config.json has fine_tune_type = {kind:?}; vlft reads plain LoRA adapters only");
    let settings = config.get("lora_parameters").filter(|parameters| !parameters.is_null()).unwrap_or(config);
    let Keys { pairs, others } = pair_keys(file, factor)?;
    let replacements = others.into_iter().map(|key| {
        let unwrapped = WRAPPED.iter().find_map(|inner| {
            let (module, tensor) = key.rsplit_once(&format!(".{inner}."))?;
            pairs.contains_key(module).then(|| format!("{module}.{tensor}"))
        });
        (unwrapped.unwrap_or_else(|| key.clone()), key)
    });
    let replacements = replacements.collect();
    let updates = pairs.into_iter().map(|(name, keys)| {
        let (experts, rank, inputs, outputs) = match keys.each_ref().map(|key| file.shape(key)) {
            [&[inputs, rank], &[rows, outputs]] if rank == rows => (None, rank, inputs, outputs),
            [&[experts, rank, inputs], &[count, outputs, columns]] if [experts, rank] == [count, columns] => {
                (Some(experts), rank, inputs, outputs)
            }
            _ => return Err(mismatch(file, &keys)),
        };
        let stated = settings["rank"].as_u64().unwrap_or(rank as u64);
        ensure!(
            stated == rank as u64,
            "{} has the rank {rank}, but adapter_config.json says {stated}; use the config that was saved with it",
            keys[0]
        );
        let scale = settings["scale"].as_f64().or_else(|| Some(settings["alpha"].as_f64()? / rank as f64));
        let scale =
            scale.context("adapter_config.json has neither a scale nor an alpha; add the one used in training")?;
        let is_embedding = is_embedding_module(leaf(&name));
        let target = Target { name, experts, outputs, input_shape: vec![inputs] };
        Ok(Update { scale, is_embedding, ..Update::new(file, target, rank, keys)? })
    });
    Ok(Contents { updates: updates.collect::<Result<_>>()?, replacements, left_out: Vec::new() })
}

/// An embedding's factors have the same keys as a linear layer's, so only the module's name tells them apart.
fn is_embedding_module(module: &str) -> bool {
    module.starts_with("embed_tokens") || module.ends_with("embeddings") || ["wte", "wpe"].contains(&module)
}
