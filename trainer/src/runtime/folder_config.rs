//! An adapter's folder, or a merged model's, in the place of a config file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::Value;
use vlft_data::image::is_image_file;
use vlft_weights::Adapter;

use crate::config::{Config, Precision};
use crate::inputs::adapter;
use crate::inputs::metadata::AdapterMetadata;
use crate::run;

impl Config {
    /// [`Config::load`], where `path` may also be the folder of an adapter, a run or a model.
    pub fn load_for_inference(path: &Path, overrides: &[String]) -> Result<Self> {
        if !path.is_dir() {
            ensure!(
                !is_image_file(path),
                "{} is no config; name the config, or an adapter's folder, first",
                path.display()
            );
            return Self::load(path, overrides);
        }
        let folder = if run::has_adapter(path) { run::adapter_folder(path) } else { path.to_owned() };
        let name = folder.display();
        let absolute = folder.canonicalize().with_context(|| format!("cannot read {name}"))?;
        let text = |path: &Path| path.to_str().map(Value::from).with_context(|| format!("{name} is not UTF-8"));
        let mut keys = Vec::new();
        if is_adapter(&folder) {
            keys.extend(adapter::base_id(&folder).map(|id| ("model.id", id.into())));
        } else {
            let is_model = folder.join("config.json").exists();
            ensure!(is_model, "{name} holds no adapter or model; name the config, an adapter or a merged model first");
            keys.push(("model.id", text(&absolute)?));
        }
        // The folder may be a run's adapter, its merge, or one of its checkpoints.
        let run = absolute.ancestors().skip(1).take(2).find(|output| output.join(run::METRICS).exists());
        let output =
            run.map_or_else(|| PathBuf::from("runs").join(absolute.file_name().unwrap_or_default()), Path::to_owned);
        keys.push(("train.output_dir", text(&output)?));
        let recorded = AdapterMetadata::read(&folder)?.unwrap_or_default();
        for (key, tokens) in
            [("data.max_length", recorded.max_length), ("generate.max_new_tokens", recorded.max_new_tokens)]
        {
            keys.extend(tokens.map(|tokens| (key, Value::from(tokens as i64))));
        }
        Self::of_folder(&folder, keys, overrides)
    }

    /// The adapter whose folder stands for the config file.
    pub(super) fn adapter_folder(&self) -> Option<&Path> {
        self.folder().filter(|folder| is_adapter(folder))
    }

    /// A config file has its own `model.dtype`. A folder's answers were scored in the one that it records.
    pub(super) fn saved_precision(&self, recorded: Option<&AdapterMetadata>) -> Precision {
        let dtype = recorded.filter(|_| self.folder().is_some()).map(|recorded| recorded.dtype);
        dtype.filter(|&dtype| dtype == Precision::F32).unwrap_or_default()
    }
}

fn is_adapter(folder: &Path) -> bool {
    folder.join(Adapter::CONFIG).exists()
}
