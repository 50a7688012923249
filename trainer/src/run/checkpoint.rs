//! A checkpoint: a PEFT adapter, with the optimizer's state and all else that an exact resume needs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use vlft_weights::{TensorFile, files};

use super::format::{Manifest, State};
use super::{METRICS, adapter_files};
use crate::inputs::metadata::{FORMAT_VERSION, digest};

const STATE: &str = "state.json";
/// The key of state.json that holds the digest of all its other values.
const SEAL: &str = "seal";
const OPTIMIZER: &str = "optimizer.safetensors";

pub(super) fn is_checkpoint_file(name: &str) -> bool {
    adapter_files::FILES.contains(&name) || [STATE, OPTIMIZER, METRICS].contains(&name)
}

/// A checkpoint on the disk whose digests have been verified.
pub(crate) struct RunCheckpoint {
    pub(crate) folder: PathBuf,
    pub(crate) state: State,
}

/// The digest of the manifest's values. It does not depend on the file's white space.
fn seal(manifest: &Value) -> Value {
    blake3::hash(manifest.to_string().as_bytes()).to_hex().as_str().into()
}

impl State {
    /// Makes a checkpoint of `folder`, which already holds the adapter.
    pub(crate) fn write(self, folder: &Path, optimizer: &TensorFile, metrics: &str) -> Result<()> {
        optimizer.write(&folder.join(OPTIMIZER))?;
        files::write(&folder.join(METRICS), metrics.as_bytes())?;
        let mut blake3 = BTreeMap::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            blake3.insert(entry.file_name().to_string_lossy().into_owned(), digest(&entry.path())?);
        }
        let mut manifest = serde_json::to_value(Manifest { format_version: FORMAT_VERSION, blake3, state: self })?;
        manifest[SEAL] = seal(&manifest);
        files::write_json(&folder.join(STATE), &manifest)
    }
}

impl RunCheckpoint {
    /// The outer error is a later format version, which is fatal. The inner error is damage, which a caller may skip.
    pub(crate) fn open(folder: &Path) -> Result<Result<Self>> {
        let manifest = files::read_json::<Value>(&folder.join(STATE));
        let version = manifest.as_ref().ok().and_then(|manifest| manifest["format_version"].as_u64()).unwrap_or(0);
        ensure!(version <= FORMAT_VERSION, "{} has format version {version}; upgrade vlft to use it", folder.display());
        Ok(manifest.and_then(|mut manifest| {
            let stated = manifest.as_object_mut().and_then(|fields| fields.shift_remove(SEAL));
            ensure!(stated == Some(seal(&manifest)), "{STATE} is not as it was saved");
            let Manifest { blake3, state, .. } = files::parse(&manifest).context(STATE)?;
            for (name, expected) in blake3 {
                ensure!(digest(&folder.join(&name))? == expected, "{name} is not as it was saved");
            }
            Ok(Self { folder: folder.to_owned(), state })
        }))
    }

    pub(crate) fn optimizer(&self) -> Result<TensorFile> {
        TensorFile::read(&self.folder.join(OPTIMIZER))
    }

    pub(crate) fn metrics(&self) -> Result<String> {
        Ok(String::from_utf8(files::read(&self.folder.join(METRICS))?)?)
    }
}
