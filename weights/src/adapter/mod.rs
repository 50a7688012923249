//! LoRA adapters. [`Adapter`] is the one that is trained, saved in PEFT's layout. `stored` reads any tool's files.

pub(crate) mod config;
pub(crate) mod stored;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::display::first_few;
use crate::names::WRAPPED;
use crate::{Array, Schema, TensorFile, files};
pub use config::AdapterSettings;
use stored::{AdapterLayout, Lora, peft};
pub use target::{Factors, Target};

#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    pub settings: AdapterSettings,
    /// By target name.
    pub factors: BTreeMap<String, Factors>,
}

impl Adapter {
    pub const CONFIG: &str = stored::CONFIG;
    pub const WEIGHTS: &str = peft::WEIGHTS;

    /// Reads a PEFT adapter for the model that has `targets`. Every tensor in it must belong to one of them.
    pub fn read(folder: &Path, targets: &[Target], schema: &Schema) -> Result<Self> {
        let config_path = folder.join(Self::CONFIG);
        ensure!(config_path.exists(), "{} is not an adapter: it has no {}", folder.display(), Self::CONFIG);
        let settings = AdapterSettings::for_training(&files::read_json(&config_path)?);
        let settings = settings.with_context(|| config_path.display().to_string())?;
        let weights = folder.join(Self::WEIGHTS);
        ensure!(weights.exists(), "{} has no {}; save the adapter as safetensors", folder.display(), Self::WEIGHTS);
        let stored = Lora::open(&weights)?;
        let file = stored.path().display();
        ensure!(stored.layout == AdapterLayout::Peft, "{file} has MLX's keys; run `vlft convert` on it");

        let mut unused: BTreeMap<_, _> = targets.iter().map(|target| (target.name.as_str(), target)).collect();
        let mut unmatched = Vec::from_iter(stored.contents.replacements.values().cloned());
        let mut factors = BTreeMap::new();
        let (without_effect, updates): (Vec<_>, Vec<_>) =
            stored.updates().iter().partition(|update| schema.is_unused(&update.target.name));
        if !without_effect.is_empty() {
            let names = Vec::from_iter(without_effect.iter().map(|update| update.target.name.clone()));
            log::warn!(
                "{file} adapts modules that the model never runs, and those are left out: {}",
                first_few(&names)
            );
        }
        for update in updates {
            let name = schema.name_in_memory(&update.target.name);
            let Some(target) = unused.remove(name.as_str()).filter(|_| !update.is_embedding) else {
                unmatched.push(update.keys[0].clone());
                continue;
            };
            let [found, needed] = [&update.target, target].map(|target| target.peft_shapes(settings.rank));
            ensure!(
                found == needed,
                "{file}: the factors of {name} are {found:?}, not {needed:?}; it was made for another model"
            );
            factors.insert(name, stored.factors(update)?);
        }
        ensure!(
            unmatched.is_empty(),
            "{file} was made for another model: this one has no place for {}",
            first_few(&unmatched)
        );
        Ok(Self { settings, factors })
    }

    /// `targets` are all that the model has, adapted or not.
    pub fn write(&self, folder: &Path, targets: &[Target], base_model: &str, revision: Option<&str>) -> Result<()> {
        let rank = self.settings.rank;
        let mut file = TensorFile::default();
        let mut modules = BTreeSet::new();
        let mut parameters = BTreeSet::new();
        for target in targets {
            let Some(factors) = self.factors.get(&target.name) else { continue };
            let b = target.b_for_peft(rank, &factors.b);
            let keys = peft::keys(&target.peft_module(|name| self.factors.contains_key(name)), false);
            for ((key, shape), values) in keys.into_iter().zip(target.peft_shapes(rank)).zip([factors.a.clone(), b]) {
                file.0.insert(key, Array { shape, values });
            }
            let list = if target.experts.is_some() { &mut parameters } else { &mut modules };
            list.insert(self.name_in_config(target, targets));
        }
        let mut config = self.settings.config(Some(base_model), &modules, &parameters);
        if let Some(revision) = revision {
            config["revision"] = revision.into();
        }
        files::create_folder(folder)?;
        file.write(&folder.join(Self::WEIGHTS))?;
        files::write_json(&folder.join(Self::CONFIG), &config)
    }

    /// PEFT matches names by suffix, anywhere in the model. So a target is listed by its suffix only if every target
    /// with that suffix is adapted, and otherwise by its full name.
    fn name_in_config<'a>(&self, target: &'a Target, targets: &[Target]) -> &'a str {
        // A suffix would also match a layer's wrapper, which PEFT cannot adapt, and the same layers in other towers.
        if targets.iter().any(|other| other.name.ends_with(WRAPPED)) {
            return &target.name;
        }
        let parts = if target.experts.is_some() { 3 } else { 1 };
        let suffix = target.name.rmatch_indices('.').nth(parts - 1).map_or("", |(at, _)| &target.name[at..]);
        let mut matched = targets.iter().filter(|other| other.name.ends_with(suffix));
        // A number would also match the layers themselves.
        let is_exact =
            suffix.contains(char::is_alphabetic) && matched.all(|other| self.factors.contains_key(&other.name));
        if is_exact { &suffix[1..] } else { &target.name }
    }
}
