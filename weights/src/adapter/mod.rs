//! LoRA adapters in PEFT's folder layout.

pub(crate) mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::schema::some_of;
use crate::{Array, Schema, TensorFile, files};

pub(crate) const KEY_PREFIX: &str = "base_model.model.";

/// Settings with which an adapter is more than an update `scale · B A` of each weight.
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

/// The `init_lora_weights`, beside true and false, that are known to leave the model's own weights alone.
const HARMLESS_STARTS: [&str; 5] = ["eva", "gaussian", "mica", "nora", "orthogonal"];

/// A weight that can take an adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The module's name, or for experts the parameter's.
    pub name: String,
    pub experts: Option<usize>,
    pub outputs: usize,
    /// `[inputs]`, or a convolution's channels and kernel.
    pub input_shape: Vec<usize>,
}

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

/// `A` as [matrices * rank, inputs] and `Bᵀ` as [matrices * rank, outputs]; each expert's rows are consecutive.
#[derive(Clone, Debug, PartialEq)]
pub struct Factors {
    pub a: Vec<f32>,
    pub b: Vec<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    pub settings: AdapterSettings,
    /// By target name.
    pub factors: BTreeMap<String, Factors>,
}

impl AdapterSettings {
    pub fn scale(&self) -> f64 {
        self.alpha / if self.rslora { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    /// The settings of any plain LoRA adapter.
    pub(crate) fn from_config(config: &Value) -> Result<Self> {
        ensure!(config["peft_type"] == "LORA", "peft_type is {}; vlft reads LoRA adapters only", config["peft_type"]);
        if let Some(key) = first_set(config, &NOT_PLAIN) {
            bail!("vlft does not support {key} = {}; use a plain LoRA adapter", config[key]);
        }
        let start = &config["init_lora_weights"];
        ensure!(
            start.as_str().is_none_or(|start| HARMLESS_STARTS.contains(&start.to_lowercase().as_str())),
            "init_lora_weights = {start} changes the model's own weights, or is not known to leave them alone; save the \
             adapter with PEFT's path_initial_model_for_weight_conversion, which makes it a plain one"
        );
        let settings: Self = files::parse(config)?;
        ensure!(settings.rank > 0, "r must be at least 1");
        Ok(settings)
    }

    pub(crate) fn config(&self, base: Option<&str>, modules: &BTreeSet<&str>, parameters: &BTreeSet<&str>) -> Value {
        json!({
            "base_model_name_or_path": base,
            "bias": "none",
            "inference_mode": true,
            "lora_alpha": number(self.alpha),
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

/// A whole number is written as one, as PEFT declares alpha an integer.
pub(crate) fn number(value: f64) -> Value {
    if value.fract() == 0.0 { json!(value as i64) } else { json!(value) }
}

impl Target {
    pub fn matrices(&self) -> usize {
        self.experts.unwrap_or(1)
    }

    pub fn inputs(&self) -> usize {
        self.input_shape.iter().product()
    }

    /// The shapes of PEFT's `lora_A` and `lora_B`.
    pub(crate) fn stored_shapes(&self, rank: usize) -> [Vec<usize>; 2] {
        let rows = self.matrices() * rank;
        let kernel = vec![1; self.input_shape.len() - 1];
        [[&[rows], &self.input_shape[..]].concat(), [vec![self.outputs, rows], kernel].concat()]
    }

    /// Where each value of our `Bᵀ` stands in PEFT's `B`, whose columns interleave the experts.
    fn places_in_b(&self, rank: usize) -> impl Iterator<Item = usize> {
        let experts = self.matrices();
        let outputs = self.outputs;
        (0..experts * rank).flat_map(move |row| {
            let column = row % rank * experts + row / rank;
            (0..outputs).map(move |output| output * experts * rank + column)
        })
    }

    /// Our `Bᵀ`, from PEFT's `B`.
    pub(crate) fn b_from_peft(&self, rank: usize, stored: &[f32]) -> Vec<f32> {
        self.places_in_b(rank).map(|at| stored[at]).collect()
    }

    pub(crate) fn b_for_peft(&self, rank: usize, ours: &[f32]) -> Vec<f32> {
        let mut stored = vec![0.0; ours.len()];
        self.places_in_b(rank).zip(ours).for_each(|(at, &value)| stored[at] = value);
        stored
    }

    /// The module that holds the adapter.
    pub(crate) fn holder(&self, is_adapted: impl Fn(&str) -> bool) -> String {
        if self.experts.is_some() { holder_of_stack(&self.name, is_adapted) } else { self.name.clone() }
    }
}

/// PEFT wraps the experts' module once for each parameter, the first innermost.
pub(crate) fn holder_of_stack(parameter: &str, is_adapted: impl Fn(&str) -> bool) -> String {
    match parameter.rsplit_once('.') {
        Some((module, "gate_up_proj")) if is_adapted(&format!("{module}.down_proj")) => format!("{module}.base_layer"),
        Some((module, _)) => module.to_owned(),
        None => parameter.to_owned(),
    }
}

/// Whether the config's `target_parameters` has this parameter.
pub(crate) fn lists_parameter(config: &Value, name: &str) -> bool {
    config["target_parameters"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .any(|end| name.ends_with(end))
}

pub(crate) fn keys(holder: &str) -> [String; 2] {
    ["A", "B"].map(|factor| format!("{holder}.lora_{factor}.weight"))
}

impl Adapter {
    pub const CONFIG: &str = "adapter_config.json";
    pub const WEIGHTS: &str = "adapter_model.safetensors";

    /// Reads an adapter for the model that has `targets`. Every tensor must find its place.
    pub fn read(folder: &Path, targets: &[Target], schema: &Schema) -> Result<Self> {
        let path = folder.join(Self::CONFIG);
        let weights_path = folder.join(Self::WEIGHTS);
        ensure!(path.exists(), "{} is no adapter: it has no {}", folder.display(), Self::CONFIG);
        let config: Value = files::read_json(&path)?;
        let settings = ensure_trainable(&config).and_then(|()| AdapterSettings::from_config(&config));
        let settings = settings.with_context(|| path.display().to_string())?;
        let is_listed = |name: &str| lists_parameter(&config, name);

        let in_memory = |key: String| schema.name_in_memory(key.strip_prefix(KEY_PREFIX).unwrap_or(&key));
        let mut stored: BTreeMap<_, _> =
            TensorFile::read(&weights_path)?.0.into_iter().map(|(key, array)| (in_memory(key), array)).collect();
        let mut factors = BTreeMap::new();
        for target in targets.iter().filter(|target| target.experts.is_none() || is_listed(&target.name)) {
            let keys = keys(&target.holder(is_listed));
            let (a, b) = match keys.each_ref().map(|key| stored.remove(key)) {
                [None, None] => continue,
                [Some(a), Some(b)] => (a, b),
                _ => bail!("{} has only one of {} and {}", weights_path.display(), keys[0], keys[1]),
            };
            for ((key, array), shape) in keys.iter().zip([&a, &b]).zip(target.stored_shapes(settings.rank)) {
                let file = weights_path.display();
                let found = &array.shape;
                ensure!(*found == shape, "{file}: {key} is {found:?}, not {shape:?}; it was made for another model");
                ensure!(array.values.iter().all(|value| value.is_finite()), "{file}: {key} holds NaN or infinity");
            }
            let b = target.b_from_peft(settings.rank, &b.values);
            factors.insert(target.name.clone(), Factors { a: a.values, b });
        }
        let file = weights_path.display();
        let left = stored.into_keys().collect::<Vec<_>>();
        ensure!(left.is_empty(), "{file}: the model has no place for {}; it was made for another", some_of(&left));
        ensure!(!factors.is_empty(), "{file} holds no tensors");
        Ok(Self { settings, factors })
    }

    /// `targets` is all that the model has, adapted or not.
    pub fn write(&self, folder: &Path, targets: &[Target], base_model: &str, revision: Option<&str>) -> Result<()> {
        let rank = self.settings.rank;
        let mut file = TensorFile::default();
        let mut modules = BTreeSet::new();
        let mut parameters = BTreeSet::new();
        for target in targets {
            let Some(factors) = self.factors.get(&target.name) else { continue };
            let b = target.b_for_peft(rank, &factors.b);
            let keys = keys(&target.holder(|name| self.factors.contains_key(name)));
            for ((key, shape), values) in keys.iter().zip(target.stored_shapes(rank)).zip([factors.a.clone(), b]) {
                file.0.insert(format!("{KEY_PREFIX}{key}"), Array { shape, values });
            }
            if target.experts.is_some() { &mut parameters } else { &mut modules }
                .insert(self.shortest_name(target, targets));
        }
        let mut config = self.settings.config(Some(base_model), &modules, &parameters);
        if let Some(revision) = revision {
            config["revision"] = revision.into();
        }
        files::create_folder(folder)?;
        file.write(&folder.join(Self::WEIGHTS))?;
        files::write_json(&folder.join(Self::CONFIG), &config)
    }

    /// PEFT matches the ends of names all over the model: a short end serves only if all that it matches is adapted.
    fn shortest_name<'a>(&self, target: &'a Target, targets: &[Target]) -> &'a str {
        let parts = if target.experts.is_some() { 3 } else { 1 };
        let end = target.name.rmatch_indices('.').nth(parts - 1).map_or("", |(at, _)| &target.name[at..]);
        let mut matched = targets.iter().filter(|other| other.name.ends_with(end));
        // A number would also match the layers themselves.
        let is_exact = end.contains(char::is_alphabetic) && matched.all(|other| self.factors.contains_key(&other.name));
        if is_exact { &end[1..] } else { &target.name }
    }
}

fn first_set(config: &Value, keys: &[&'static str]) -> Option<&'static str> {
    keys.iter().copied().find(|&key| ![Value::Null, json!(false), json!({}), json!([])].contains(&config[key]))
}

fn ensure_trainable(config: &Value) -> Result<()> {
    ensure!(!config["peft_type"].is_null(), "peft_type is missing; if the adapter is MLX's, run `vlft convert` on it");
    if let Some(key) = first_set(config, &NOT_TRAINABLE) {
        bail!("an adapter with {key} cannot be trained or evaluated; run `vlft merge`, and use the merged model");
    }
    Ok(())
}
