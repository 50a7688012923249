//! Writes a copy of a checkpoint with its repairable faults corrected.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use serde_json::Value;

use super::fault::Repair;
use super::index::{self, INDEX, SINGLE_FILE};
use crate::files::{self, MODEL_CONFIG};
use crate::tensors::{SafetensorsFile, StoredTensor};
use crate::{Catalog, Fault, Quantizer, Staging};

/// Larger files are linked. Smaller ones are copied, so that editing one does not change the original.
const LARGEST_COPY: u64 = 64 << 20;

impl Catalog {
    /// `faults` come from [`Catalog::faults_against`]. Returns the shards that had to be written anew.
    pub fn repair(&self, faults: &[Fault], out: &Path) -> Result<Vec<String>> {
        let repair = combined_repair(faults)?;
        let original = fs::canonicalize(&self.folder).with_context(|| self.folder.display().to_string())?;
        let destination = resolved(out)?;
        ensure!(
            !destination.starts_with(&original),
            "{} is inside the checkpoint, which a repair never changes; choose another folder",
            out.display()
        );
        let staging = Staging::create(&destination)?;

        let mut weight_map = BTreeMap::new();
        let mut total_size = 0;
        let mut rewritten = Vec::new();
        for shard in &self.shards {
            let file = SafetensorsFile::open(&self.folder.join(shard))?;
            let to = staging.path(shard);
            let kept =
                file.tensors.iter().filter(|(name, _)| !repair.dropped.contains(&(shard.clone(), (*name).clone())));
            let kept = Vec::from_iter(kept.map(|(name, tensor)| (repair.renamed.get(name).unwrap_or(name), tensor)));
            let size = kept.iter().map(|(_, tensor)| tensor.size() as u64).sum();
            if kept.iter().map(|&(name, _)| name).eq(file.tensors.keys()) {
                link(&file.path, &to)?;
            } else {
                staging.ensure_room(size)?;
                write_shard(&file, &kept, &to).with_context(|| format!("cannot write {}", to.display()))?;
                rewritten.push(shard.clone());
            }
            total_size += size;
            weight_map.extend(kept.iter().map(|&(name, _)| (name.clone(), shard.as_str())));
        }
        if self.shards != [SINGLE_FILE] {
            index::write(&staging.path(INDEX), total_size, &weight_map)?;
        }
        let is_replaced = |name: &str| {
            name == INDEX
                || self.shards.iter().any(|shard| shard == name)
                || repair.drops_quantization_config && Quantizer::SIDE_FILES.contains(&name)
        };
        copy_folder(&self.folder, &staging.path(""), &is_replaced)?;
        if repair.drops_quantization_config {
            let config = files::read_json(&self.folder.join(MODEL_CONFIG))?;
            files::write_json(&staging.path(MODEL_CONFIG), &without_quantization(config))?;
        }
        staging.publish(MODEL_CONFIG)?;
        Ok(rewritten)
    }
}

/// Fails if any of the faults has no repair.
fn combined_repair(faults: &[Fault]) -> Result<Repair> {
    let uncertain = Vec::from_iter(faults.iter().filter(|fault| !fault.is_repairable()).map(|fault| &*fault.message));
    ensure!(uncertain.is_empty(), "nothing was written, as there is no certain repair for: {}", uncertain.join("\n"));
    let mut combined = Repair::default();
    for repair in faults.iter().filter_map(|fault| fault.repair.clone()) {
        combined.dropped.extend(repair.dropped);
        combined.renamed.extend(repair.renamed);
        combined.drops_quantization_config |= repair.drops_quantization_config;
    }
    Ok(combined)
}

/// Where `path` leads, through links and `..`, whether or not its folders exist.
fn resolved(path: &Path) -> Result<PathBuf> {
    let mut place = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == Component::ParentDir {
            place.pop();
        } else {
            place.push(part);
            place = fs::canonicalize(&place).unwrap_or(place);
        }
    }
    Ok(place)
}

/// Writes `tensors` under the given names, with the metadata and the permissions of the `original` shard.
fn write_shard(original: &SafetensorsFile, tensors: &[(&String, &StoredTensor)], to: &Path) -> Result<()> {
    let metadata = (!original.metadata.is_empty()).then(|| original.metadata.clone().into_iter().collect());
    let views = tensors
        .iter()
        .map(|&(name, tensor)| Ok((name, TensorView::new(tensor.dtype, tensor.shape.clone(), tensor.bytes())?)));
    safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, metadata, to)?;
    fs::set_permissions(to, fs::metadata(&original.path)?.permissions())?;
    Ok(fs::File::open(to)?.sync_all()?)
}

fn without_quantization(mut config: Value) -> Value {
    for (place, key) in [("", "quantization_config"), ("", "quantization"), ("/text_config", "quantization_config")] {
        config.pointer_mut(place).and_then(Value::as_object_mut).map(|settings| settings.shift_remove(key));
    }
    config
}

/// Prefers a hard link, which outlives the original. Across file systems, and for a folder, the link is symbolic.
fn link(from: &Path, to: &Path) -> Result<()> {
    let linked = fs::canonicalize(from)
        .and_then(|from| fs::hard_link(&from, to).or_else(|_| std::os::unix::fs::symlink(from, to)));
    linked.with_context(|| format!("cannot link {} to {}", to.display(), from.display()))
}

/// Leaves out hidden folders, such as `.git`. A link to a folder stays a link to that folder.
fn copy_folder(from: &Path, to: &Path, is_left_out: &dyn Fn(&str) -> bool) -> Result<()> {
    files::create_folder(to)?;
    for from in files::list(from)? {
        let name = from.file_name().unwrap_or_default();
        let to = to.join(name);
        let name = name.to_string_lossy();
        match fs::metadata(&from) {
            _ if is_left_out(&name) => {}
            Ok(file) if file.is_dir() && name.starts_with('.') => {}
            _ if from.symlink_metadata()?.is_dir() => copy_folder(&from, &to, &|_| false)?,
            Ok(file) if file.is_dir() || file.len() > LARGEST_COPY => link(&from, &to)?,
            Ok(file) if file.is_file() => files::copy(&from, &to)?,
            _ => log::warn!("{} leads to no file or folder, so it is left out", from.display()),
        }
    }
    Ok(())
}
