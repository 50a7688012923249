//! The adapter that a run starts from.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vlft_models::{Model, Selection};
use vlft_weights::{Adapter, AdapterSettings, Factors, files};

use crate::config::LoraSettings;

/// What to evaluate, or to ask.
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

/// The adapter's shape, and its values if it continues another.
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
    /// Settles what `lora` leaves open: from the adapter in `start`, or else by the defaults.
    pub(crate) fn new(model: &Model, lora: &LoraSettings, start: Option<&Path>) -> Result<Self> {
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
            let earlier = model.selection_of(adapter);
            let odd = earlier
                .names()
                .chain(selection.names())
                .find(|&name| earlier.contains(name) != selection.contains(name));
            ensure!(
                odd.is_none(),
                "{folder} and the config do not adapt the same weights, such as {}; remove lora.targets and \
                 lora.vision_targets to take the adapter's",
                odd.unwrap_or_default()
            );
        }
        if selection.has_experts() && settings.dropout > 0.0 {
            log::warn!("lora.dropout leaves the experts out, as PEFT has no dropout for them");
        }
        Ok(Self { selection, settings, start: adapter })
    }

    pub(crate) fn shape(&self) -> AdapterShape {
        AdapterShape { settings: self.settings, targets: self.selection.names().map(str::to_owned).collect() }
    }

    /// The adapter in `checkpoint`. Where this spec has an adapter to start from, that is the one.
    pub(crate) fn into_resumed(self, model: &Model, checkpoint: &Path) -> Result<Adapter> {
        Ok(Adapter { settings: self.settings, ..self.start.map_or_else(|| read(model, checkpoint), Ok)? })
    }

    pub(crate) fn into_adapter(self, seed: u64) -> Adapter {
        match self.start {
            Some(start) => Adapter { settings: self.settings, ..start },
            None => self.selection.fresh_adapter(self.settings, seed),
        }
    }
}

pub(crate) fn read(model: &Model, folder: &Path) -> Result<Adapter> {
    Adapter::read(folder, &model.targets(), model.schema())
}

/// What the adapter's config calls its model.
pub(crate) fn base_id(folder: &Path) -> Option<String> {
    let config: serde_json::Value = files::read_json(&folder.join(Adapter::CONFIG)).ok()?;
    config["base_model_name_or_path"].as_str().map(str::to_owned)
}
