//! Turns `model.id` into a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::IgnoredAny;

use crate::catalog::index::{self, INDEX, SINGLE_FILE};
use crate::files::{self, MODEL_CONFIG};
use crate::hub::{MAIN, Repository, Settings};
use crate::tensors::SafetensorsFile;
use crate::{Catalog, Checkpoint, Fault, Quantizer, Schema};

/// The small files that describe a model, apart from config.json. No model has all of them.
const METADATA: [&str; 9] = [
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
];

/// A model's files: a folder, or a snapshot in the Hugging Face cache.
pub struct Source {
    folder: PathBuf,
    is_snapshot: bool,
    /// Present while files can still be downloaded.
    remote: Option<Repository>,
}

impl Source {
    /// Finds the model, and downloads its small files if it is on the hub. `revision` defaults to the main branch.
    pub fn open(id: &str, revision: Option<&str>) -> Result<Self> {
        Self::open_with(id, revision, Settings::from_environment)
    }

    pub(crate) fn open_with(
        id: &str,
        revision: Option<&str>,
        settings: impl FnOnce() -> Result<Settings>,
    ) -> Result<Self> {
        let path = Path::new(id);
        let revision = revision.unwrap_or(MAIN);
        if path.is_dir() {
            ensure!(path.join(MODEL_CONFIG).is_file(), "{id} has no config.json; set model.id to a model's folder");
            ensure!(revision == MAIN, "{id} is a folder, which has no revisions; remove model.revision");
            return Ok(Self { folder: path.to_owned(), is_snapshot: false, remote: None });
        }
        if !Self::is_hub_id(id) {
            bail!("model.id {id:?} is neither a folder nor a Hugging Face id of the form \"owner/name\"");
        }
        let (folder, remote) = Repository::open(id, revision, settings()?)?;
        if let Some(remote) = &remote {
            remote.require(MODEL_CONFIG)?;
            for name in METADATA.into_iter().chain(Quantizer::SIDE_FILES) {
                remote.fetch(name)?;
            }
            if !folder.join("tokenizer.json").exists() {
                remote.fetch("vocab.json")?;
                remote.fetch("merges.txt")?;
            }
            // Offline runs keep the cached commit that has its weights, until this commit has its weights too.
            if !remote.offline_snapshot().is_some_and(|cached| has_all_shards(&cached)) || has_all_shards(&folder) {
                remote.update_reference()?;
            }
        }
        Ok(Self { folder, is_snapshot: true, remote })
    }

    /// None for a local folder.
    pub fn commit(&self) -> Option<&str> {
        self.folder.file_name().filter(|_| self.is_snapshot)?.to_str()
    }

    pub fn is_hub_id(id: &str) -> bool {
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether any shard is on the disk and none is still to be downloaded.
    pub fn has_weights(&self) -> Result<bool> {
        let shards = index::shard_names(&self.folder)?;
        let present = shards.iter().filter(|name| self.folder.join(name).exists()).count();
        Ok(present == shards.len() || (present > 0 && self.remote.is_none()))
    }

    /// A fault for each file of the tokenizer, the chat template or the processor that exists but cannot be read.
    pub fn broken_files(&self) -> Vec<Fault> {
        let check = |path: PathBuf| -> Result<()> {
            let bytes = files::read(&path)?;
            if path.extension().is_some_and(|end| end == "json") {
                let parsed = serde_json::from_slice::<IgnoredAny>(&bytes);
                parsed.with_context(|| format!("{} is not JSON; download it again", path.display()))?;
            }
            Ok(())
        };
        let names = METADATA.into_iter().filter(|&name| name != INDEX).chain(["vocab.json", "merges.txt"]);
        let paths = names.map(|name| self.folder.join(name)).filter(|path| path.exists());
        paths.filter_map(|path| Some(Fault::fatal("broken file", check(path).err()?))).collect()
    }

    /// Reads the shards' headers from the disk, or else from the hub. None if there are no shards to read.
    pub fn survey(&self) -> Option<Catalog> {
        if self.remote.is_none() && self.has_weights().is_ok_and(|has| !has) {
            return None;
        }
        let read = |path: &Path| match (&self.remote, path.file_name().and_then(|name| name.to_str())) {
            (Some(remote), Some(name)) if !path.exists() => {
                SafetensorsFile::preview(path, |len| remote.start_of(name, len))
            }
            _ => SafetensorsFile::open(path),
        };
        Some(Catalog::survey_with(&self.folder, &read))
    }

    /// [`Source::survey`], checked against a model's schema.
    pub fn checkpoint(&self, schema: &Schema) -> Result<Option<Checkpoint>> {
        self.survey().map(|catalog| Checkpoint::new(&catalog, schema)).transpose()
    }

    /// Downloads the weights, and the files that only other programs read.
    pub fn download_for_serving(&self) -> Result<()> {
        const FILES: [&str; 8] = [
            "LICENSE",
            "added_tokens.json",
            "merges.txt",
            "model_mtp.safetensors",
            "mtp.safetensors",
            "tokenizer.model",
            "video_preprocessor_config.json",
            "vocab.json",
        ];
        if let Some(remote) = &self.remote {
            FILES.iter().try_for_each(|name| remote.fetch(name).map(drop))?;
        }
        self.download_weights()
    }

    pub fn download_weights(&self) -> Result<()> {
        if let Some(remote) = &self.remote {
            index::shard_names(&self.folder)?.iter().try_for_each(|name| remote.require(name))?;
            remote.update_reference()?;
        }
        ensure!(
            self.has_weights()?,
            "{} has no {SINGLE_FILE}, nor the shards of an index; download the model's safetensors files, with \
             HF_HUB_OFFLINE unset",
            self.folder.display()
        );
        Ok(())
    }
}

fn has_all_shards(folder: &Path) -> bool {
    index::shard_names(folder).is_ok_and(|shards| shards.iter().all(|name| folder.join(name).exists()))
}
