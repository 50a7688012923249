//! Which files of a folder are the model's shards, and whether they agree with each other and with the index.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::fault::{Fault, Repair};
use crate::display::first_few;
use crate::files;
use crate::tensors::{SafetensorsFile, StoredTensor};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const MISSING_SHARD: &str = "missing shard";

/// Opens the shard at a path, or previews it on the hub.
pub(crate) type OpenShard<'a> = &'a dyn Fn(&Path) -> Result<SafetensorsFile>;
/// The shard of each tensor, as the index has it.
type WeightMap = BTreeMap<String, String>;
/// All the stored copies of each tensor, by its name.
type Copies = BTreeMap<String, Vec<StoredTensor>>;

fn read_index(folder: &Path) -> Result<Option<WeightMap>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: WeightMap,
    }

    let path = folder.join(INDEX);
    if !path.exists() {
        return Ok(None);
    }
    let Index { weight_map } = files::read_json(&path)?;
    for name in weight_map.values() {
        let is_plain = Path::new(name).file_name().is_some_and(|file| file == name.as_str());
        ensure!(is_plain, "{} names the shard {name:?}, which is not a file beside it", path.display());
    }
    Ok(Some(weight_map))
}

pub(crate) fn write(path: &Path, total_size: u64, weight_map: &BTreeMap<String, &str>) -> Result<()> {
    files::write_json(path, &json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}))
}

pub(crate) fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    let index = read_index(folder).or_else(|error| folder.join(SINGLE_FILE).exists().then_some(None).ok_or(error))?;
    Ok(choose_shards(folder, index.as_ref()))
}

fn choose_shards(folder: &Path, index: Option<&WeightMap>) -> BTreeSet<String> {
    let single = [SINGLE_FILE.to_owned()].into();
    let named: BTreeSet<_> = index.into_iter().flat_map(BTreeMap::values).cloned().collect();
    // As in transformers, the single file wins: saving a smaller copy over a sharded model leaves the old index behind.
    // But AutoRound uses that name for one shard among several, and its index then lists it.
    if folder.join(SINGLE_FILE).exists() && !named.contains(SINGLE_FILE) {
        return single;
    }
    // If any shard of the index exists, another numbered series may be left over from an older model.
    let is_index_obsolete = !named.iter().any(|name| folder.join(name).exists());
    let series = numbered_series(folder).into_iter().filter(|series| is_index_obsolete || series.is_superset(&named));
    match <[_; 1]>::try_from(series.collect::<Vec<_>>()) {
        Ok([series]) => series,
        Err(_) if named.is_empty() => single,
        Err(_) => named,
    }
}

/// For files such as `model-00002-of-00003.safetensors`: all the names of their series, here or not.
fn numbered_series(folder: &Path) -> BTreeSet<BTreeSet<String>> {
    let series = |name: String| {
        let (start, total) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let count = total.parse::<u16>().ok()?;
        let digits = number.len();
        let name_at = |at: u16| format!("{stem}-{at:0digits$}-of-{total}.safetensors");
        // Where the numbers start at zero, the total is either the count or the last number.
        let numbers = match [0, count].map(|at| folder.join(name_at(at)).exists()) {
            [true, true] => 0..=count,
            [true, false] => 0..=count.saturating_sub(1),
            [false, _] => 1..=count,
        };
        let names: BTreeSet<_> = numbers.map(name_at).collect();
        (stem.starts_with("model") && names.contains(&name)).then_some(names)
    };
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| series(entry.file_name().into_string().ok()?)).collect()
}

/// What a folder's shards hold, with one copy of each tensor.
pub(crate) struct Contents {
    pub(crate) shards: BTreeSet<String>,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    pub(crate) faults: Vec<Fault>,
    /// Every shard could be read.
    pub(crate) is_complete: bool,
}

pub(super) fn read_shards(folder: &Path, open: OpenShard) -> Contents {
    let (index, mut faults) = match read_index(folder) {
        Ok(index) => (index, Vec::new()),
        Err(error) => {
            let fault = Fault::repairable("broken index", format!("{error:#}"), Repair::default());
            (None, vec![Fault { is_fatal: !folder.join(SINGLE_FILE).exists(), ..fault }])
        }
    };
    let shards = choose_shards(folder, index.as_ref());
    let mut copies = Copies::new();
    let mut missing = Vec::new();
    let mut is_complete = true;
    for (name, path) in shards.iter().map(|name| (name, folder.join(name))) {
        // Removing a duplicate may leave one of several shards empty, and the index then omits that shard.
        let may_be_empty =
            shards.len() > 1 && index.as_ref().is_some_and(|index| index.values().all(|shard| shard != name));
        match open(&path) {
            Ok(file) if file.tensors.is_empty() && !may_be_empty => {
                let message = format!("{} holds no tensors; download or save the model again", path.display());
                faults.push(Fault::fatal("broken shard", message));
            }
            Ok(file) => {
                file.tensors.into_iter().for_each(|(name, tensor)| copies.entry(name).or_default().push(tensor));
                continue;
            }
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::NotFound) => {
                missing.push(path.display().to_string())
            }
            Err(error) => faults.push(Fault::fatal("broken shard", error)),
        }
        is_complete = false;
    }
    if !missing.is_empty() {
        let message = format!("missing shards: {}; download the model's safetensors files again", first_few(&missing));
        faults.push(Fault::fatal(MISSING_SHARD, message));
    }
    if is_complete && faults.is_empty() {
        faults.extend(stale_index(folder, index.as_ref(), &shards, &copies));
    }
    faults.extend(duplicates(folder, &mut copies));
    let tensors = copies.into_iter().map(|(name, mut copies)| (name, copies.swap_remove(0))).collect();
    Contents { shards, tensors, faults, is_complete }
}

fn stale_index(folder: &Path, index: Option<&WeightMap>, shards: &BTreeSet<String>, copies: &Copies) -> Option<Fault> {
    let path = folder.join(INDEX);
    let Some(index) = index else {
        let message = format!("{} is missing, though all the shards are here", path.display());
        return (!shards.contains(SINGLE_FILE)).then(|| Fault::repairable("missing index", message, Repair::default()));
    };
    let misplaced = index.iter().filter_map(|(name, shard)| match copies.get(name) {
        None => Some(format!("{name} is in no shard")),
        Some(copies) if copies.iter().any(|copy| *copy.shard == **shard) => None,
        Some(copies) => Some(format!("{name} is in {} and not in {shard}", copies[0].shard)),
    });
    let unlisted = Vec::from_iter(copies.keys().filter(|name| !index.contains_key(*name)));
    let wrong: Vec<_> = misplaced.chain(unlisted.iter().map(|name| format!("{name} is not listed"))).collect();
    let message = format!("the index {} is stale, so the shards are trusted: {}", path.display(), first_few(&wrong));
    let stale = (!wrong.is_empty()).then(|| Fault::repairable("stale index", message, Repair::default()))?;

    // A converter may copy the index of its source, which lists other files and other names. Nothing is lost then.
    let is_foreign = !unlisted.is_empty() && !index.values().any(|shard| shards.contains(shard));
    let lost: Vec<_> = index.keys().filter(|name| !copies.contains_key(*name)).cloned().collect();
    if lost.is_empty() || is_foreign {
        return Some(stale);
    }
    let message = format!(
        "{} lists tensors that are in no shard: {}; download the model again or, if it needs none of them, take them \
         out of the index",
        path.display(),
        first_few(&lost)
    );
    Some(Fault { if_complete: Some(stale.into()), ..Fault::fatal("lost tensor", message) })
}

/// Reports tensors that are stored twice, and sorts the copy to keep first: the one in the shard with the most tensors
/// of the same module.
fn duplicates(folder: &Path, copies: &mut Copies) -> Vec<Fault> {
    let names: Vec<_> = copies.iter().filter(|(_, copies)| copies.len() > 1).map(|(name, _)| name.clone()).collect();
    let mut same = Vec::new();
    let mut different = Vec::new();
    let mut dropped = BTreeSet::new();
    for name in names {
        let module = name[..name.rfind('.').map_or(name.len(), |dot| dot + 1)].to_owned();
        let siblings = copies.range(module.clone()..).take_while(|(name, _)| name.starts_with(&module));
        let sibling_shards: Vec<_> = siblings.flat_map(|(_, copies)| copies).map(|copy| copy.shard.clone()).collect();
        let Some(copies) = copies.get_mut(&name) else { continue };
        copies.sort_by_key(|copy| sibling_shards.iter().filter(|&shard| *shard != copy.shard).count());
        for copy in &copies[1..] {
            let [first, second] = [&copies[0], copy].map(|copy| folder.join(&*copy.shard));
            let text = format!("{name} is in both {} and {}", first.display(), second.display());
            if copy.may_equal(&copies[0]) { &mut same } else { &mut different }.push(text);
            dropped.insert((copy.shard.to_string(), name.clone()));
        }
    }
    let mut faults = Vec::new();
    if !same.is_empty() {
        let message = format!("{}, with identical copies", first_few(&same));
        faults.push(Fault::repairable("duplicate", message, Repair { dropped, ..Repair::default() }));
    }
    if !different.is_empty() {
        let message = format!("{}, and the copies differ; download or quantize the model again", first_few(&different));
        faults.push(Fault::fatal("conflicting duplicate", message));
    }
    faults
}
