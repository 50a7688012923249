//! Which files of a folder are its shards, and whether they agree with each other and with the index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::catalog::fault::{Fault, Repair};
use crate::schema::some_of;
use crate::{StoredTensor, files};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const MISSING_SHARD: &str = "missing shard";

/// Gives the tensors of the shard at a path.
pub(crate) type ReadShard<'a> = &'a dyn Fn(&Path) -> Result<Vec<StoredTensor>>;

/// Each tensor's shard, if there is an index.
fn read_index(folder: &Path) -> Result<Option<BTreeMap<String, String>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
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

pub(crate) fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    let index = read_index(folder).or_else(|error| folder.join(SINGLE_FILE).exists().then_some(None).ok_or(error))?;
    Ok(choose_shards(folder, index.as_ref()))
}

fn choose_shards(folder: &Path, index: Option<&BTreeMap<String, String>>) -> BTreeSet<String> {
    let single = [SINGLE_FILE.to_owned()].into();
    let named: BTreeSet<_> = index.into_iter().flat_map(BTreeMap::values).cloned().collect();
    // transformers also prefers the single file, which is what saving a smaller copy over a sharded model leaves. But
    // AutoRound gives its name to one shard among others.
    if folder.join(SINGLE_FILE).exists() && !named.contains(SINGLE_FILE) {
        return single;
    }
    // While some of the named shards are here, another series may be what is left of an older model.
    let is_abandoned = !named.iter().any(|name| folder.join(name).exists());
    let series = numbered_series(folder).into_iter().filter(|series| is_abandoned || series.is_superset(&named));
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

/// What a folder's shards hold, each tensor once.
pub(crate) struct Contents {
    pub(crate) shards: BTreeSet<String>,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    pub(crate) faults: Vec<Fault>,
    /// Every shard could be read.
    pub(crate) is_whole: bool,
}

pub(crate) fn gather(folder: &Path, read: ReadShard) -> Contents {
    let (index, mut faults) = match read_index(folder) {
        Ok(index) => (index, Vec::new()),
        Err(error) => {
            let fault = Fault::repairable("broken index", format!("{error:#}"), Repair::Index);
            (None, vec![Fault { is_fatal: !folder.join(SINGLE_FILE).exists(), ..fault }])
        }
    };
    let shards = choose_shards(folder, index.as_ref());
    let mut copies = BTreeMap::<_, Vec<_>>::new();
    let mut missing = Vec::new();
    let mut is_whole = true;
    for (name, path) in shards.iter().map(|name| (name, folder.join(name))) {
        // Taking out a duplicate may leave one of several shards empty, and the index then does without it.
        let is_spare =
            shards.len() > 1 && index.as_ref().is_some_and(|index| index.values().all(|shard| shard != name));
        match read(&path) {
            Ok(tensors) if tensors.is_empty() && !is_spare => {
                let message = format!("{} holds no tensors; download or save the model again", path.display());
                faults.push(Fault::fatal("broken shard", message));
            }
            Ok(tensors) => {
                tensors.into_iter().for_each(|tensor| copies.entry(tensor.name.clone()).or_default().push(tensor));
                continue;
            }
            Err(error) if error.is::<crate::tensors::Absent>() => missing.push(path.display().to_string()),
            Err(error) => faults.push(Fault::fatal("broken shard", error.context(path.display().to_string()))),
        }
        is_whole = false;
    }
    if !missing.is_empty() {
        let message = format!("missing shards: {}; download the model's safetensors files again", some_of(&missing));
        faults.push(Fault::fatal(MISSING_SHARD, message));
    }
    if is_whole && faults.is_empty() {
        faults.extend(stale_index(folder, index.as_ref(), &shards, &copies));
    }
    faults.extend(duplicates(folder, &mut copies));
    let tensors = copies.into_iter().map(|(name, mut copies)| (name, copies.swap_remove(0))).collect();
    Contents { shards, tensors, faults, is_whole }
}

type Copies = BTreeMap<String, Vec<StoredTensor>>;

fn stale_index(
    folder: &Path,
    index: Option<&BTreeMap<String, String>>,
    shards: &BTreeSet<String>,
    copies: &Copies,
) -> Option<Fault> {
    let path = folder.join(INDEX);
    let Some(index) = index else {
        let message = format!("{} is missing, though all the shards are here", path.display());
        return (!shards.contains(SINGLE_FILE)).then(|| Fault::repairable("missing index", message, Repair::Index));
    };
    let misplaced = index.iter().filter_map(|(name, shard)| match copies.get(name) {
        None => Some(format!("{name} is in no shard")),
        Some(copies) if copies.iter().any(|copy| *copy.shard == **shard) => None,
        Some(copies) => Some(format!("{name} is in {} and not in {shard}", copies[0].shard)),
    });
    let unlisted = Vec::from_iter(copies.keys().filter(|name| !index.contains_key(*name)));
    let wrong: Vec<_> = misplaced.chain(unlisted.iter().map(|name| format!("{name} is not listed"))).collect();
    let message = format!("the index {} is stale, so the shards are trusted: {}", path.display(), some_of(&wrong));
    let stale = (!wrong.is_empty()).then(|| Fault::repairable("stale index", message, Repair::Index))?;

    // A converter may copy its source's index, which then knows neither these files nor all of these names.
    let is_foreign = !unlisted.is_empty() && !index.values().any(|shard| shards.contains(shard));
    let lost: Vec<_> = index.keys().filter(|name| !copies.contains_key(*name)).cloned().collect();
    if lost.is_empty() || is_foreign {
        return Some(stale);
    }
    let message = format!(
        "{} lists tensors that are in no shard: {}; download the model again or, if it needs none of them, take them \
         out of the index",
        path.display(),
        some_of(&lost)
    );
    Some(Fault { if_whole: Some(stale.into()), ..Fault::fatal("lost tensor", message) })
}

/// Puts first the copy to keep: the one beside the most tensors of its module.
fn duplicates(folder: &Path, copies: &mut Copies) -> Vec<Fault> {
    let names: Vec<_> = copies.iter().filter(|(_, copies)| copies.len() > 1).map(|(name, _)| name.clone()).collect();
    let mut same = Vec::new();
    let mut different = Vec::new();
    let mut spare = Vec::new();
    for name in names {
        let module = name[..name.rfind('.').map_or(name.len(), |dot| dot + 1)].to_owned();
        let siblings = copies.range(module.clone()..).take_while(|(name, _)| name.starts_with(&module));
        let homes: Vec<_> = siblings.flat_map(|(_, copies)| copies).map(|copy| copy.shard.clone()).collect();
        let Some(copies) = copies.get_mut(&name) else { continue };
        copies.sort_by_key(|copy| homes.iter().filter(|&home| *home != copy.shard).count());
        for copy in &copies[1..] {
            let [first, second] = [&copies[0], copy].map(|copy| folder.join(&*copy.shard));
            let text = format!("{name} stands in both {} and {}", first.display(), second.display());
            if copy.may_equal(&copies[0]) { &mut same } else { &mut different }.push(text);
            spare.push((copy.shard.to_string(), name.clone()));
        }
    }
    let mut faults = Vec::new();
    if !same.is_empty() {
        let message = format!("{}, with identical copies", some_of(&same));
        faults.push(Fault::repairable("duplicate", message, Repair::Drop(spare)));
    }
    if !different.is_empty() {
        let message = format!("{}, and the copies differ; download or quantize the model again", some_of(&different));
        faults.push(Fault::fatal("conflicting duplicate", message));
    }
    faults
}
