//! A diffusion transformer's LoRA in one file: `lora_down`, `lora_up` and an optional `alpha` for each module.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::peft::{self, Scales};
use super::{Contents, Keys, LeftOut, NOT_A_FACTOR, Update, by_suffix, pair_keys};
use crate::tensors::SafetensorsFile;

const SUFFIXES: [[&str; 2]; 2] = [[".lora_down.weight", ".lora_up.weight"], [".lora.down.weight", ".lora.up.weight"]];
/// The prefixes before the names of the transformer's modules.
const PREFIXES: [&str; 3] = ["model.diffusion_model.", "diffusion_model.", "transformer."];
/// The same for kohya, which writes an underscore for each dot.
const KOHYA_PREFIXES: [&str; 3] = ["lora_unet_", "lora_transformer_", "lycoris_"];
const OTHER_NETWORKS: [&str; 5] = ["lora_te", "text_encoder", "te.", "unet.", "vae."];
/// Tensors that change what a module's two factors mean.
const NOT_PLAIN: [&str; 3] = [".dora_scale", ".lora_magnitude_vector", ".lora_mid.weight"];

/// The names of diffusers' modules. They tell which of kohya's underscores stand for dots.
const MODULES: &str = "add_k_proj add_q_proj add_v_proj attn attn1 attn2 blocks context_embedder ff ff_context ffn \
    img_in img_mlp img_mod linear linear_1 linear_2 net norm norm1 norm1_context norm_out proj proj_mlp proj_out \
    single_transformer_blocks time_text_embed timestep_embedder to_add_out to_k to_out to_q to_v transformer_blocks \
    txt_in txt_mlp txt_mod x_embedder";

pub(super) fn read(file: &SafetensorsFile) -> Result<Contents> {
    let Keys { pairs, others } =
        pair_keys(file, |key| by_suffix(key, &SUFFIXES).or_else(|| by_suffix(key, &peft::SUFFIXES)))?;
    if let Some(key) = others.iter().find(|key| NOT_PLAIN.iter().any(|part| key.contains(part))) {
        bail!("{key} belongs to a DoRA or a Tucker decomposition; vlft reads plain LoRA adapters only");
    }
    let mut others = BTreeSet::from_iter(others);
    let mut contents = Contents::default();
    let scales = scales_in_header(file)?;
    for (module, keys) in pairs {
        let alpha = others.take(&format!("{module}.alpha"));
        let name = match name_in_transformer(&module) {
            Ok(name) => name,
            Err(reason) => {
                contents.left_out.extend(keys.into_iter().chain(alpha).map(|key| LeftOut { key, reason }));
                continue;
            }
        };
        let update = Update::from_shapes(file, &name, keys)?;
        let scale = match (alpha, &scales) {
            (Some(key), _) => {
                let alpha = file.values(&key)?;
                ensure!(alpha.len() == 1 && alpha[0].is_finite(), "{key} is not one finite number");
                f64::from(alpha[0]) / update.rank as f64
            }
            (None, Some(scales)) => scales.of(&name).scale(),
            (None, None) => 1.0,
        };
        contents.updates.push(Update { scale, ..update });
    }
    contents.left_out.extend(others.into_iter().map(|key| LeftOut { key, reason: NOT_A_FACTOR }));
    Ok(contents)
}

/// diffusers keeps a PEFT config in the header, with the network's name before each key.
fn scales_in_header(file: &SafetensorsFile) -> Result<Option<Scales>> {
    let Some(text) = file.metadata.get("lora_adapter_metadata") else { return Ok(None) };
    let read = || {
        let all: Map<String, Value> = serde_json::from_str(text)?;
        let inner =
            all.into_iter().filter_map(|(key, value)| Some((key.strip_prefix("transformer.")?.to_owned(), value)));
        let mut config: Value = inner.collect();
        if config["r"].is_null() {
            return Ok(None);
        }
        config["peft_type"] = "LORA".into();
        Scales::read(&config).map(Some)
    };
    read().context("in the header's lora_adapter_metadata")
}

/// The module's name inside the transformer. The error is the reason for leaving the module out.
fn name_in_transformer(module: &str) -> Result<String, &'static str> {
    if let Some(joined) = KOHYA_PREFIXES.iter().find_map(|prefix| module.strip_prefix(prefix)) {
        return with_dots(joined).ok_or("not a module of a diffusers transformer");
    }
    if OTHER_NETWORKS.iter().any(|prefix| module.starts_with(prefix)) {
        return Err("not in the transformer");
    }
    Ok(PREFIXES.iter().find_map(|prefix| module.strip_prefix(prefix)).unwrap_or(module).to_owned())
}

/// Splits one of kohya's names into known module names, longest first. None if a part is unknown.
fn with_dots(joined: &str) -> Option<String> {
    let words = Vec::from_iter(joined.split('_'));
    let mut parts = Vec::new();
    let is_part = |part: &str| part.parse::<usize>().is_ok() || MODULES.split(' ').any(|module| module == part);
    let mut rest = &words[..];
    while !rest.is_empty() {
        let longest = (1..=rest.len()).rev().find(|&count| is_part(&rest[..count].join("_")))?;
        parts.push(rest[..longest].join("_"));
        rest = &rest[longest..];
    }
    Some(parts.join("."))
}
