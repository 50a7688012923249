//! The adapter that a run starts from.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vlft_models::{Model, Selection};
use vlft_weights::{Adapter, AdapterSettings, Factors, files};

use crate::config::LoraSettings;

/// The adapter that `eval` and `generate` use.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum AdapterSource {
    /// The adapter in the config's output folder.
    #[default]
    Run,
    Adapter(PathBuf),
    /// The model without an adapter.
    Base,
}

/// The adapter to train: its targets and settings, and the adapter that supplies its first values, if any.
pub(crate) struct LoraSpec {
    pub(crate) selection: Selection,
    pub(crate) settings: AdapterSettings,
    start: Option<Adapter>,
}

/// An adapter without its values, as rank 0 describes it to the others.
#[derive(Serialize, Deserialize)]
pub(crate) struct AdapterShape {
    pub(crate) settings: AdapterSettings,
    targets: Vec<String>,
}

impl AdapterShape {
    pub(crate) fn empty_adapter(&self) -> Adapter {
        let factors = self.targets.iter().map(|name| (name.clone(), Factors { a: Vec::new(), b: Vec::new() }));
        Adapter { settings: self.settings, factors: factors.collect() }
    }
}

impl LoraSpec {
    /// A key that `lora` leaves unset comes from the adapter in `lora.init_from`, or else has its default.
    pub(crate) fn new(model: &Model, lora: &LoraSettings, resumed: Option<&Path>) -> Result<Self> {
        // The checkpoint of a resumed run has the same shape as that adapter, which may have been deleted since.
        let start = lora.init_from.as_deref().map(|init_from| resumed.unwrap_or(init_from));
        let adapter = start.map(|folder| read(model, folder)).transpose()?;
        let default = AdapterSettings { rank: 16, alpha: 32.0, dropout: 0.0, rslora: false };
        let inherited = adapter.as_ref().map_or(default, |adapter| adapter.settings);
        let settings = AdapterSettings {
            rank: lora.rank.unwrap_or(inherited.rank),
            alpha: lora.alpha.unwrap_or(inherited.alpha),
            rslora: lora.rslora.unwrap_or(inherited.rslora),
            dropout: lora.dropout,
        };
        let selection = match &adapter {
            Some(adapter) if lora.targets.is_none() && lora.vision_targets.is_none() => model.selection_of(adapter),
            _ => model.select(
                lora.targets.as_deref(),
                lora.vision_targets.as_deref().unwrap_or_default(),
                settings.rank,
            )?,
        };
        if let Some((adapter, folder)) = adapter.as_ref().zip(start) {
            let folder = folder.display();
            let AdapterSettings { rank, alpha, rslora, .. } = inherited;
            ensure!(
                (rank, alpha, rslora) == (settings.rank, settings.alpha, settings.rslora),
                "{folder} has rank {rank}, alpha {alpha} and rslora {rslora}, unlike the config; set lora.rank, \
                 lora.alpha and lora.rslora to these, or remove them"
            );
            let targets = model.selection_of(adapter);
            let is_unmatched = |name: &&str| targets.contains(name) != selection.contains(name);
            if let Some(name) = targets.names().chain(selection.names()).find(is_unmatched) {
                bail!(
                    "{folder} and the config do not adapt the same weights, such as {name}; remove lora.targets and \
                     lora.vision_targets to take the adapter's"
                );
            }
        }
        if selection.has_experts() && settings.dropout > 0.0 {
            log::warn!("lora.dropout does not apply to the experts, as PEFT has no dropout for them");
        }
        Ok(Self { selection, settings, start: adapter })
    }

    pub(crate) fn shape(&self) -> AdapterShape {
        AdapterShape { settings: self.settings, targets: self.selection.names().map(str::to_owned).collect() }
    }

    /// The first values come from the `resumed` checkpoint, else from `lora.init_from`, else at random from `seed`.
    pub(crate) fn into_adapter(self, model: &Model, resumed: Option<&Path>, seed: u64) -> Result<Adapter> {
        let start = match (self.start, resumed) {
            // In a resumed run, `new` has read this from the checkpoint.
            (Some(start), _) => start,
            (None, Some(checkpoint)) => read(model, checkpoint)?,
            (None, None) => self.selection.fresh_adapter(self.settings, seed),
        };
        Ok(Adapter { settings: self.settings, ..start })
    }
}

pub(crate) fn read(model: &Model, folder: &Path) -> Result<Adapter> {
    Adapter::read(folder, &model.targets(), model.schema())
}

/// The base model's id or folder, as the adapter's config gives it.
pub(crate) fn base_id(folder: &Path) -> Option<String> {
    let config: serde_json::Value = files::read_json(&folder.join(Adapter::CONFIG)).ok()?;
    config["base_model_name_or_path"].as_str().map(str::to_owned)
}
