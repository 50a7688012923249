//! Reads PEFT's layout, including rank and alpha patterns, embeddings, and modules that were saved whole.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Contents, Keys, Update, by_suffix, pair_keys, swapped};
use crate::adapter::target::peft_module_of_stack;
use crate::names::{DOWN, GATE_UP, leaf};
use crate::tensors::SafetensorsFile;
use crate::{AdapterSettings, files};

pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
const KEY_PREFIX: &str = "base_model.model.";
const EMBEDDING_SUFFIXES: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];
pub(super) const SUFFIXES: [[&str; 2]; 3] =
    [[".lora_A.weight", ".lora_B.weight"], [".lora_A.default.weight", ".lora_B.default.weight"], EMBEDDING_SUFFIXES];

/// The keys under which a module's `A` and `B` are written.
pub(crate) fn keys(module: &str, is_embedding: bool) -> [String; 2] {
    if is_embedding { EMBEDDING_SUFFIXES } else { SUFFIXES[0] }.map(|suffix| format!("{KEY_PREFIX}{module}{suffix}"))
}

/// Each module's rank and alpha.
pub(super) struct Scales {
    common: AdapterSettings,
    ranks: Patterns<usize>,
    alphas: Patterns<f64>,
}

/// Values by regular expressions for the suffixes of module names. The first that matches counts.
struct Patterns<T>(Vec<(Regex, T)>);

impl<T: DeserializeOwned + Copy> Patterns<T> {
    fn read(config: &Value, key: &str) -> Result<Self> {
        let patterns = config[key].as_object().into_iter().flatten().map(|(pattern, value)| {
            let read = || anyhow::Ok((Regex::new(&format!(r"^(.*\.)?({pattern})$"))?, files::parse(value)?));
            read().with_context(|| format!("{key} has the entry {pattern:?}, which vlft cannot read"))
        });
        patterns.collect::<Result<_>>().map(Self)
    }

    fn get(&self, name: &str) -> Option<T> {
        self.0.iter().find(|(pattern, _)| pattern.is_match(name)).map(|&(_, value)| value)
    }
}

impl Scales {
    pub(super) fn read(config: &Value) -> Result<Self> {
        Ok(Self {
            common: AdapterSettings::from_config(config)?,
            ranks: Patterns::read(config, "rank_pattern")?,
            alphas: Patterns::read(config, "alpha_pattern")?,
        })
    }

    pub(super) fn of(&self, name: &str) -> AdapterSettings {
        let rank = self.ranks.get(name).unwrap_or(self.common.rank);
        let alpha = self.alphas.get(name).unwrap_or(self.common.alpha);
        AdapterSettings { rank, alpha, ..self.common }
    }
}

pub(super) fn read(file: &SafetensorsFile, config: &Value) -> Result<Contents> {
    let scales = Scales::read(config).context("in adapter_config.json")?;
    let unprefixed = |key: &str| key.strip_prefix(KEY_PREFIX).unwrap_or(key).to_owned();
    let Keys { pairs, others } = pair_keys(file, |key| by_suffix(key, &SUFFIXES))?;
    let mut updates = Vec::new();
    for (peft_module, keys) in pairs {
        let peft_module = unprefixed(&peft_module);
        let stack = stack_in(&peft_module, config);
        let mut update = Update::from_shapes(file, stack.as_ref().unwrap_or(&peft_module), keys)?;
        let settings = scales.of(&update.target.name);
        let rows = update.rank;
        ensure!(
            if stack.is_some() { rows.is_multiple_of(settings.rank) } else { rows == settings.rank },
            "{} has {rows} rows, but adapter_config.json gives it the rank {}; use the config that was saved with it",
            update.keys[0],
            settings.rank
        );
        update.target.experts = stack.map(|_| rows / settings.rank);
        let is_embedding = update.keys[0].ends_with(EMBEDDING_SUFFIXES[0]);
        updates.push(Update { rank: settings.rank, scale: settings.scale(), is_embedding, ..update });
    }
    detect_swapped(&mut updates);
    let replacements = others.into_iter().map(|key| (unprefixed(&key).replace(".base_layer.", "."), key));
    Ok(Contents { updates, replacements: replacements.collect(), left_out: Vec::new() })
}

/// The stack of experts whose factors PEFT saves under this module, if there is one.
fn stack_in(peft_module: &str, config: &Value) -> Option<String> {
    let module = peft_module.strip_suffix(".base_layer").unwrap_or(peft_module);
    let listed = config["target_parameters"].as_array().map_or(&[][..], Vec::as_slice);
    let is_listed = |name: &str| listed.iter().filter_map(Value::as_str).any(|suffix| name.ends_with(suffix));
    let mut stacks = [GATE_UP, DOWN].into_iter().map(|stack| format!("{module}.{stack}"));
    stacks.find(|name| {
        leaf(module) == "experts" && is_listed(name) && peft_module_of_stack(name, is_listed) == peft_module
    })
}

/// PEFT 0.18 assumes that every stack is [experts, inputs, outputs], so under transformers 5 it swaps the factors. The
/// shapes show this: gate_up_proj must have twice as many outputs as down_proj has inputs.
fn detect_swapped(updates: &mut [Update]) {
    let stacks = updates.iter().enumerate().filter(|(_, update)| update.target.experts.is_some());
    let stacks: BTreeMap<_, _> = stacks.map(|(at, update)| (update.target.name.clone(), at)).collect();
    for (name, &first) in &stacks {
        let down = name.strip_suffix(GATE_UP).and_then(|module| stacks.get(&format!("{module}{DOWN}")));
        let Some(&second) = down else { continue };
        let [gate_up, down] = [first, second].map(|at| swapped(&updates[at].target));
        if gate_up.outputs == 2 * down.inputs() && gate_up.inputs() == down.outputs {
            for (at, target) in [(first, gate_up), (second, down)] {
                updates[at].target = target;
                updates[at].is_swapped = true;
            }
        }
    }
}
