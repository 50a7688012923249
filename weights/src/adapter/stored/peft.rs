//! PEFT's layout, with the settings that training has no use for: patterns, embeddings and modules saved whole.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Contents, Update, by_ending, exchanged, pairs};
use crate::adapter::{KEY_PREFIX, holder_of_stack, lists_parameter};
use crate::names::{DOWN, GATE_UP, leaf};
use crate::tensors::file::TensorReader;
use crate::{AdapterSettings, files};

pub(crate) const EMBEDDING_ENDINGS: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];
pub(super) const ENDINGS: [[&str; 2]; 3] =
    [[".lora_A.weight", ".lora_B.weight"], [".lora_A.default.weight", ".lora_B.default.weight"], EMBEDDING_ENDINGS];

/// Each module's rank and alpha.
pub(super) struct Scales {
    common: AdapterSettings,
    ranks: Patterns<usize>,
    alphas: Patterns<f64>,
}

/// Regular expressions for the ends of names. The first that matches counts.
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
        let common = AdapterSettings::from_config(config)?;
        Ok(Self {
            common,
            ranks: Patterns::read(config, "rank_pattern")?,
            alphas: Patterns::read(config, "alpha_pattern")?,
        })
    }

    pub(super) fn of(&self, name: &str) -> AdapterSettings {
        let rank = self.ranks.get(name);
        let alpha = self.alphas.get(name);
        AdapterSettings {
            rank: rank.unwrap_or(self.common.rank),
            alpha: alpha.unwrap_or(self.common.alpha),
            ..self.common
        }
    }
}

pub(super) fn read(file: &TensorReader, config: &Value) -> Result<Contents> {
    let scales = Scales::read(config).context("in adapter_config.json")?;
    let unprefixed = |key: &str| key.strip_prefix(KEY_PREFIX).unwrap_or(key).to_owned();
    let (pairs, others) = pairs(file, |key| by_ending(key, &ENDINGS))?;
    let mut updates = Vec::new();
    for (holder, keys) in pairs {
        let holder = unprefixed(&holder);
        let stack = stack_in(&holder, config);
        let mut update = Update::from_shapes(file, stack.as_ref().unwrap_or(&holder), keys)?;
        let settings = scales.of(&update.target.name);
        let rows = update.rank;
        ensure!(
            if stack.is_some() { rows.is_multiple_of(settings.rank) } else { rows == settings.rank },
            "{} has {rows} rows, but adapter_config.json gives it the rank {}; use the config that was saved with it",
            update.keys[0],
            settings.rank
        );
        update.target.experts = stack.map(|_| rows / settings.rank);
        let is_embedding = update.keys[0].ends_with(EMBEDDING_ENDINGS[0]);
        updates.push(Update { rank: settings.rank, scale: settings.scale(), is_embedding, ..update });
    }
    restore_exchanged(&mut updates);
    let replacements = others.into_iter().map(|key| (unprefixed(&key).replace(".base_layer.", "."), key));
    Ok(Contents { updates, replacements: replacements.collect(), left_out: Vec::new() })
}

/// The stack of experts whose adapter this module holds.
fn stack_in(holder: &str, config: &Value) -> Option<String> {
    let module = holder.strip_suffix(".base_layer").unwrap_or(holder);
    let is_listed = |name: &str| lists_parameter(config, name);
    let mut stacks = [GATE_UP, DOWN].into_iter().map(|stack| format!("{module}.{stack}"));
    stacks.find(|name| leaf(module) == "experts" && is_listed(name) && holder_of_stack(name, is_listed) == holder)
}

/// PEFT 0.18 takes every stack for [experts, inputs, outputs], so under transformers 5 its factors are exchanged.
/// A layer's two stacks tell: the first has twice as many outputs as the second has inputs.
fn restore_exchanged(updates: &mut [Update]) {
    let stacks = updates.iter().enumerate().filter(|(_, update)| update.target.experts.is_some());
    let stacks: BTreeMap<_, _> = stacks.map(|(at, update)| (update.target.name.clone(), at)).collect();
    for (name, &first) in &stacks {
        let down = name.strip_suffix(GATE_UP).and_then(|module| stacks.get(&format!("{module}{DOWN}")));
        let Some(&second) = down else { continue };
        let [gate_up, down] = [first, second].map(|at| exchanged(&updates[at].target));
        if gate_up.outputs == 2 * down.inputs() && gate_up.inputs() == down.outputs {
            for (at, target) in [(first, gate_up), (second, down)] {
                (updates[at].target, updates[at].is_exchanged) = (target, true);
            }
        }
    }
}
