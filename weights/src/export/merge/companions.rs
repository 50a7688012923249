//! The files beside a merged model's shards: its config, its index, and the base's tokenizer and processor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::plan::{Outcome, Plan};
use crate::catalog::index::{INDEX, SINGLE_FILE};
use crate::export::encode::Float;
use crate::staging::{Staging, entries};
use crate::tensors::file::TensorReader;
use crate::{Adapter, files};

pub(super) const CONFIG: &str = "config.json";

/// Weights that lack the adapter, and that a loader might prefer to the merged ones.
const WEIGHT_ENDINGS: [&str; 10] =
    [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json"];
const QUANTIZATION_FILES: [&str; 5] =
    ["hf_quant_config.json", "quant_config.json", "quantization_config.json", "quantize_config.json", "recipe.yaml"];
const QUANTIZATION_KEYS: [&str; 3] = ["quantization_config", "quantization", "compression_config"];
const TEMPLATES: &str = "additional_chat_templates";

/// Copies the base's small files, and its draft layer. Returns the names of the weight files and folders that stay
/// behind.
pub(super) fn copy(base: &Path, plan: &Plan, staging: &Staging) -> Result<Vec<String>> {
    let shards = BTreeSet::from_iter(plan.jobs.iter().map(|job| &*job.weight.shard));
    let mut left = Vec::new();
    for path in entries(base)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_outdated = plan.outcome != Outcome::Same && QUANTIZATION_FILES.contains(&name.as_str());
        if name.starts_with('.')
            || shards.contains(name.as_str())
            || [CONFIG, INDEX].contains(&name.as_str())
            || is_outdated
        {
            continue;
        }
        let is_weights = WEIGHT_ENDINGS.iter().any(|end| name.ends_with(end));
        if name == TEMPLATES {
            files::create_folder(&staging.path(TEMPLATES))?;
            entries(&path)?.iter().try_for_each(|file| copy_file(file, &staging.path(file.strip_prefix(base)?)))?;
        } else if path.is_file() && name != Adapter::CONFIG && (!is_weights || is_draft_layer(&path, plan)) {
            copy_file(&path, &staging.path(&name))?;
        } else {
            left.push(name);
        }
    }
    Ok(left)
}

/// Whether a file has only the draft layer for speculative decoding, in a format that the merge's config describes.
fn is_draft_layer(path: &Path, plan: &Plan) -> bool {
    TensorReader::open(path).is_ok_and(|file| {
        let is_plain = |name: &str| matches!(file.dtype(name), Dtype::BF16 | Dtype::F16 | Dtype::F32);
        let is_draft = |name: &str| name.split('.').any(|part| part == "mtp");
        file.names().iter().all(|name| is_draft(name) && (plan.outcome == Outcome::Same || is_plain(name)))
    })
}

/// Not `fs::copy`, which would keep a cache's read-only permissions.
fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let copy = || {
        let mut file = fs::File::create(to)?;
        std::io::copy(&mut fs::File::open(from)?, &mut file)?;
        file.sync_all()
    };
    copy().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

pub(super) fn write_index(base: &Path, plan: &Plan, staging: &Staging) -> Result<()> {
    let tensors =
        plan.jobs.iter().flat_map(|job| job.tensors().into_iter().map(|tensor| (tensor.name, &*job.weight.shard)));
    let homes: BTreeMap<_, _> = tensors.collect();
    if !base.join(INDEX).exists() && homes.values().all(|shard| *shard == SINGLE_FILE) {
        return Ok(());
    }
    files::write_json(&staging.path(INDEX), &json!({"metadata": {"total_size": plan.bytes()}, "weight_map": homes}))
}

pub(super) fn write_config(base: &Path, plan: &Plan, staging: &Staging) -> Result<()> {
    let original: Value = files::read_json(&base.join(CONFIG))?;
    let mut config = original.clone();
    if plan.outcome != Outcome::Same {
        let dtype = match plan.outcome {
            Outcome::Float(Float::F32) => Some("float32"),
            Outcome::Float(_) => Some("bfloat16"),
            _ => None,
        };
        remove_quantization(&mut config, dtype);
    }
    if let Outcome::Fp8 { block } = plan.outcome {
        let plain =
            plan.jobs.iter().filter(|job| job.weight.is_real() && job.weight.shape.len() > 1 && !job.is_quantized());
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
        copy_file(&base.join(CONFIG), &staging.path(CONFIG))
    } else {
        files::write_json(&staging.path(CONFIG), &config)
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
