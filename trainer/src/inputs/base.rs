//! The model that a config names, as far as it can be known without reading its weights.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use vlft_models::Model;
use vlft_weights::{Checkpoint, Layout, Quantization, Quantizer, Source, Storage, TensorSpec, files};

use crate::config::ModelSettings;

pub(crate) struct Base {
    source: Source,
    pub(crate) model: Model,
    /// Each tensor's stored format and size, by name. A tensor that is not listed takes no memory.
    storage: BTreeMap<String, Storage>,
    /// Present if the weights were already on the disk when the model was opened.
    checkpoint: Option<Checkpoint>,
}

impl Base {
    pub(crate) fn open(settings: &ModelSettings) -> Result<Self> {
        let source = Source::open(&settings.id, settings.revision.as_deref())?;
        let model = Model::describe(source.folder())?;
        let checkpoint = source.checkpoint(model.schema())?;
        let storage = match &checkpoint {
            Some(checkpoint) => checkpoint.storage().clone(),
            None => announced_storage(source.folder(), &model)?,
        };
        Ok(Self { source, model, storage, checkpoint: checkpoint.filter(Checkpoint::is_here) })
    }

    pub(crate) fn folder(&self) -> &Path {
        self.source.folder()
    }

    /// None for a model in a local folder.
    pub(crate) fn commit(&self) -> Option<String> {
        self.source.commit().map(str::to_owned)
    }

    pub(crate) fn has_tokenizer(&self) -> bool {
        ["tokenizer.json", "vocab.json"].iter().any(|name| self.source.folder().join(name).exists())
    }

    /// Downloads the weights, if need be.
    pub(crate) fn checkpoint(&self) -> Result<Checkpoint> {
        if let Some(checkpoint) = &self.checkpoint {
            return Ok(checkpoint.clone());
        }
        self.source.download_weights()?;
        Checkpoint::open(self.source.folder(), self.model.schema())
    }

    /// A tensor's format and size in memory, after `quantization`.
    pub(crate) fn storage(&self, spec: &TensorSpec, quantization: Quantization) -> Option<Storage> {
        self.storage.get(&spec.name).map(|&stored| spec.rounded(stored, quantization).unwrap_or(stored))
    }
}

/// A digest that identifies the model in `folder`: it covers its config, its image settings and its weights.
pub(crate) fn fingerprint(folder: &Path, checkpoint: &Checkpoint) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(checkpoint.fingerprint().as_bytes());
    let paths = ["config.json", "preprocessor_config.json", "processor_config.json"];
    for path in paths.map(|name| folder.join(name)).iter().filter(|path| path.exists()) {
        let mut settings: Value = files::read_json(path)?;
        settings.sort_all_objects();
        hasher.update(settings.to_string().as_bytes());
    }
    Ok(hasher.finalize().to_hex().to_string())
}

/// Estimates each tensor's storage from config.json, for a model whose shards' headers are not available.
pub(crate) fn announced_storage(folder: &Path, model: &Model) -> Result<BTreeMap<String, Storage>> {
    let config: Value = files::read_json(&folder.join("config.json"))?;
    let types = [&config, &config["text_config"]].map(|part| [&part["dtype"], &part["torch_dtype"]]);
    let plain = match types.as_flattened().iter().find_map(|dtype| dtype.as_str()) {
        Some("float32") => Layout::F32,
        Some("float16") => Layout::F16,
        _ => Layout::Bf16,
    };
    let quantized = Quantizer::read(folder)?.layout;
    let storage = model.schema().tensors.iter().filter(|spec| spec.parameters() > 0).map(|spec| {
        (spec.name.clone(), quantized.filter(|_| spec.is_projection()).unwrap_or(plain).storage(spec.stack()))
    });
    Ok(storage.collect())
}
