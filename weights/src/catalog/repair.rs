//! Writes a copy of a checkpoint without the faults whose right answer is certain.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::catalog::fault::Repair;
use crate::catalog::index::{INDEX, SINGLE_FILE};
use crate::staging::Staging;
use crate::tensors::{self, Bytes};
use crate::{Catalog, Fault, Quantizer, StoredTensor, files};

const CONFIG: &str = "config.json";
/// A file that is larger is linked. Others are copied, so that editing one does not change the original.
const LARGEST_COPY: u64 = 64 << 20;

/// All that the repairs ask for.
#[derive(Default)]
struct Changes<'a> {
    /// (shard, tensor)
    dropped: BTreeSet<(&'a str, &'a str)>,
    renamed: BTreeMap<&'a str, &'a str>,
    drops_quantization: bool,
}

impl Catalog {
    /// `faults` are the catalog's own, and its mismatch with a model. Returns the shards that had to be written anew.
    pub fn repair(&self, faults: &[Fault], out: &Path) -> Result<Vec<String>> {
        let changes = Changes::of(faults)?;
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
            let from = self.folder.join(shard);
            let to = staging.path(shard);
            let stored = tensors::open(&from).with_context(|| from.display().to_string())?;
            let kept = stored.iter().filter(|tensor| !changes.dropped.contains(&(shard, &tensor.name)));
            let kept: Vec<_> = kept.map(|tensor| (changes.name_of(tensor), tensor)).collect();
            if kept.len() == stored.len() && kept.iter().all(|(name, tensor)| *name == tensor.name) {
                link(&from, &to)?;
            } else {
                staging.ensure_room(kept.iter().map(|(_, tensor)| tensor.size() as u64).sum())?;
                write_shard(&stored[0], &kept, &to).with_context(|| format!("cannot write {}", to.display()))?;
                rewritten.push(shard.clone());
            }
            total_size += kept.iter().map(|(_, tensor)| tensor.size()).sum::<usize>();
            weight_map.extend(kept.iter().map(|(name, _)| ((*name).to_owned(), shard)));
        }
        if self.shards != [SINGLE_FILE] {
            let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
            files::write_json(&staging.path(INDEX), &index)?;
        }
        let is_replaced = |name: &str| {
            name == INDEX
                || self.shards.iter().any(|shard| shard == name)
                || changes.drops_quantization && Quantizer::SIDE_FILES.contains(&name)
        };
        copy_folder(&self.folder, &staging.path(""), &is_replaced)?;
        if changes.drops_quantization {
            files::write_json(
                &staging.path(CONFIG),
                &without_quantization(files::read_json(&self.folder.join(CONFIG))?),
            )?;
        }
        staging.publish(CONFIG)?;
        Ok(rewritten)
    }
}

impl<'a> Changes<'a> {
    fn of(faults: &'a [Fault]) -> Result<Self> {
        let mut changes = Self::default();
        let mut uncertain = Vec::new();
        for fault in faults {
            match &fault.repair {
                None => uncertain.push(fault.message.as_str()),
                // The index is always written anew.
                Some(Repair::Index) => {}
                Some(Repair::Drop(copies)) => {
                    changes.dropped.extend(copies.iter().map(|(shard, name)| (&**shard, &**name)))
                }
                Some(Repair::DropQuantizationConfig) => changes.drops_quantization = true,
                Some(Repair::Rename(names)) => changes.renamed.extend(names.iter().map(|(old, new)| (&**old, &**new))),
            }
        }
        ensure!(
            uncertain.is_empty(),
            "nothing was written, as there is no certain repair for: {}",
            uncertain.join("\n")
        );
        Ok(changes)
    }

    fn name_of<'b>(&'b self, tensor: &'b StoredTensor) -> &'b str {
        self.renamed.get(tensor.name.as_str()).copied().unwrap_or(&tensor.name)
    }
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

/// The new shard keeps the metadata of the one in which `neighbour` lies.
fn write_shard(neighbour: &StoredTensor, tensors: &[(&str, &StoredTensor)], to: &Path) -> Result<()> {
    let Bytes::Mapped(file, _) = &neighbour.bytes else { unreachable!("the shard was opened here") };
    let metadata = SafeTensors::read_metadata(file)?.1.metadata().clone();
    let views = tensors
        .iter()
        .map(|(name, tensor)| Ok((*name, TensorView::new(tensor.dtype, tensor.shape.clone(), tensor.bytes())?)));
    safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, metadata, to)?;
    fs::set_permissions(to, file.file.metadata()?.permissions())?;
    Ok(fs::File::open(to)?.sync_all()?)
}

fn without_quantization(mut config: Value) -> Value {
    for (place, key) in [("", "quantization_config"), ("", "quantization"), ("/text_config", "quantization_config")] {
        config.pointer_mut(place).and_then(Value::as_object_mut).map(|settings| settings.shift_remove(key));
    }
    config
}

/// A hard link outlives the original. Across file systems, and for a folder, only a symbolic one is possible.
fn link(from: &Path, to: &Path) -> Result<()> {
    let linked = fs::canonicalize(from)
        .and_then(|from| fs::hard_link(&from, to).or_else(|_| std::os::unix::fs::symlink(from, to)));
    linked.with_context(|| format!("cannot link {} to {}", to.display(), from.display()))
}

/// Hidden folders, such as `.git`, stay behind. A link to a folder stays a link to that folder.
fn copy_folder(from: &Path, to: &Path, is_left_out: &dyn Fn(&str) -> bool) -> Result<()> {
    files::create_folder(to)?;
    for entry in from.read_dir().with_context(|| format!("cannot list {}", from.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let from = entry.path();
        let to = to.join(entry.file_name());
        match fs::metadata(&from) {
            _ if is_left_out(&name) => {}
            Ok(file) if file.is_dir() && name.starts_with('.') => {}
            _ if entry.file_type()?.is_dir() => copy_folder(&from, &to, &|_| false)?,
            Ok(file) if file.is_dir() || file.len() > LARGEST_COPY => link(&from, &to)?,
            Ok(file) if file.is_file() => {
                files::write(&to, &fs::read(&from).with_context(|| format!("cannot read {}", from.display()))?)?
            }
            _ => log::warn!("{} leads to no file or folder, so it is left out", from.display()),
        }
    }
    Ok(())
}
