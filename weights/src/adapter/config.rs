//! PEFT's adapter_config.json.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::files;

/// Settings with which an adapter does more than add `scale · B A` to each weight.
const NOT_PLAIN: [&str; 8] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];

/// Settings that can be merged, but not trained or evaluated.
const NOT_TRAINABLE: [&str; 5] =
    ["alpha_pattern", "fan_in_fan_out", "modules_to_save", "rank_pattern", "trainable_token_indices"];

/// The values of `init_lora_weights`, besides true and false, that are known not to change the base model's weights.
const HARMLESS_INITS: [&str; 5] = ["eva", "gaussian", "mica", "nora", "orthogonal"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterSettings {
    #[serde(rename = "r")]
    pub rank: usize,
    #[serde(rename = "lora_alpha")]
    pub alpha: f64,
    #[serde(rename = "lora_dropout", default)]
    pub dropout: f64,
    #[serde(rename = "use_rslora", default)]
    pub rslora: bool,
}

impl AdapterSettings {
    pub fn scale(&self) -> f64 {
        self.alpha / if self.rslora { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    /// Fails for anything but plain LoRA.
    pub(super) fn from_config(config: &Value) -> Result<Self> {
        ensure!(config["peft_type"] == "LORA", "peft_type is {}; vlft reads LoRA adapters only", config["peft_type"]);
        if let Some(key) = first_enabled(config, &NOT_PLAIN) {
            bail!("vlft does not support {key} = {}; use a plain LoRA adapter", config[key]);
        }
        let init = &config["init_lora_weights"];
        ensure!(
            init.as_str().is_none_or(|init| HARMLESS_INITS.contains(&init.to_lowercase().as_str())),
            "init_lora_weights = {init} changes the base model's weights, or is not known to leave them alone; save \
             the adapter with PEFT's path_initial_model_for_weight_conversion, which makes it a plain one"
        );
        let settings: Self = files::parse(config)?;
        ensure!(settings.rank > 0, "r must be at least 1");
        Ok(settings)
    }

    /// Also fails for what only a merge can apply.
    pub(super) fn for_training(config: &Value) -> Result<Self> {
        ensure!(
            !config["peft_type"].is_null(),
            "peft_type is missing; if the adapter is MLX's, run `vlft convert` on it"
        );
        if let Some(key) = first_enabled(config, &NOT_TRAINABLE) {
            bail!("an adapter with {key} cannot be trained or evaluated; run `vlft merge`, and use the merged model");
        }
        Self::from_config(config)
    }

    pub(crate) fn config(&self, base: Option<&str>, modules: &BTreeSet<&str>, parameters: &BTreeSet<&str>) -> Value {
        json!({
            "base_model_name_or_path": base,
            "bias": "none",
            "inference_mode": true,
            "lora_alpha": alpha_to_json(self.alpha),
            // PEFT refuses to load dropout together with target parameters.
            "lora_dropout": if parameters.is_empty() { self.dropout } else { 0.0 },
            "peft_type": "LORA",
            "r": self.rank,
            "target_modules": modules,
            "target_parameters": (!parameters.is_empty()).then_some(parameters),
            "task_type": null,
            "use_rslora": self.rslora,
        })
    }
}

/// PEFT declares alpha an integer, so a whole number is written without a fraction.
pub(crate) fn alpha_to_json(alpha: f64) -> Value {
    if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) }
}

fn first_enabled(config: &Value, keys: &[&'static str]) -> Option<&'static str> {
    keys.iter().copied().find(|&key| ![Value::Null, json!(false), json!({}), json!([])].contains(&config[key]))
}
