//! The files beside a merged model's shards: its config, its index, and the base's tokenizer and processor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::InferenceFiles;
use super::plan::{OutputFormat, Plan};
use crate::catalog::index::{self, INDEX, SINGLE_FILE};
use crate::export::encode::Float;
use crate::files::{self, MODEL_CONFIG};
use crate::tensors::SafetensorsFile;
use crate::{Adapter, Staging};

/// Other weight files are not copied: they lack the adapter, and a loader might prefer them to the merged ones.
const WEIGHT_SUFFIXES: [&str; 10] =
    [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json"];
const QUANTIZATION_FILES: [&str; 5] =
    ["hf_quant_config.json", "quant_config.json", "quantization_config.json", "quantize_config.json", "recipe.yaml"];
const QUANTIZATION_KEYS: [&str; 3] = ["quantization_config", "quantization", "compression_config"];
const TEMPLATES: &str = "additional_chat_templates";

/// Copies the base's small files, and any file with its draft layer. Returns the weight files and folders left out.
pub(super) fn copy(base: &Path, plan: &Plan, staging: &Staging) -> Result<Vec<String>> {
    let shards = BTreeSet::from_iter(plan.jobs.iter().map(|job| &*job.weight.shard));
    let mut not_copied = Vec::new();
    for path in files::list(base)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_outdated = plan.format != OutputFormat::Same && QUANTIZATION_FILES.contains(&name.as_str());
        let is_rewritten = shards.contains(name.as_str()) || [MODEL_CONFIG, INDEX].contains(&name.as_str());
        if name.starts_with('.') || is_rewritten || is_outdated {
            continue;
        }
        let is_weights = WEIGHT_SUFFIXES.iter().any(|end| name.ends_with(end));
        if name == TEMPLATES {
            files::create_folder(&staging.path(TEMPLATES))?;
            files::list(&path)?
                .iter()
                .try_for_each(|file| files::copy(file, &staging.path(file.strip_prefix(base)?)))?;
        } else if path.is_file() && name != Adapter::CONFIG && (!is_weights || is_draft_layer(&path, plan)) {
            files::copy(&path, &staging.path(&name))?;
        } else {
            not_copied.push(name);
        }
    }
    Ok(not_copied)
}

/// Whether a file has only the draft layer for speculative decoding, in a format that the merge's config describes.
fn is_draft_layer(path: &Path, plan: &Plan) -> bool {
    SafetensorsFile::open(path).is_ok_and(|file| {
        let is_draft = |name: &str| name.split('.').any(|part| part == "mtp");
        file.tensors
            .values()
            .all(|tensor| is_draft(&tensor.name) && (plan.format == OutputFormat::Same || tensor.is_float()))
    })
}

pub(super) fn write_index(base: &Path, plan: &Plan, staging: &Staging) -> Result<()> {
    let tensors =
        plan.jobs.iter().flat_map(|job| job.tensors().into_iter().map(|tensor| (tensor.name, &*job.weight.shard)));
    let weight_map: BTreeMap<_, _> = tensors.collect();
    if !base.join(INDEX).exists() && weight_map.values().all(|shard| *shard == SINGLE_FILE) {
        return Ok(());
    }
    index::write(&staging.path(INDEX), plan.bytes(), &weight_map)
}

pub(super) fn write_config(base: &Path, plan: &Plan, inference: &InferenceFiles, staging: &Staging) -> Result<()> {
    let original: Value = files::read_json(&base.join(MODEL_CONFIG))?;
    let mut config = original.clone();
    inference.edit_config(&mut config);
    if plan.format != OutputFormat::Same {
        let dtype = match plan.format {
            OutputFormat::Float(Float::F32) => Some("float32"),
            OutputFormat::Float(_) => Some("bfloat16"),
            _ => None,
        };
        remove_quantization(&mut config, dtype);
    }
    if let OutputFormat::Fp8 { block } = plan.format {
        let plain = plan
            .jobs
            .iter()
            .filter(|job| job.weight.is_adaptable() && job.weight.shape.len() > 1 && !job.is_quantized());
        let modules: BTreeSet<_> =
            plain.map(|job| job.weight.name.trim_end_matches(".weight")).chain(["lm_head"]).collect();
        // vLLM reads the first list, and transformers the second.
        config["quantization_config"] = json!({
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": block,
            "ignored_layers": modules,
            "modules_to_not_convert": modules,
        });
    }
    if config == original {
        files::copy(&base.join(MODEL_CONFIG), &staging.path(MODEL_CONFIG))
    } else {
        files::write_json(&staging.path(MODEL_CONFIG), &config)
    }
}

/// Here, and in the configs of the model's parts.
fn remove_quantization(config: &mut Value, dtype: Option<&str>) {
    let Some(config) = config.as_object_mut() else { return };
    config.retain(|key, _| !QUANTIZATION_KEYS.contains(&key.as_str()));
    for (key, value) in config {
        if let Some(dtype) = dtype
            && ["dtype", "torch_dtype"].contains(&key.as_str())
        {
            *value = dtype.into();
        } else if key.ends_with("_config") {
            remove_quantization(value, dtype);
        }
    }
}
