//! The data files in a folder that `datasets` laid out.

use std::collections::BTreeSet;
use std::iter::once;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{Record, Records};
use crate::ReadOptions;
use crate::columns::is_image_column;

/// Which part of a folder is meant, where it has several.
#[derive(Clone, Copy)]
pub enum Split {
    Train,
    Validation,
}

impl Split {
    /// The split's names in file and folder names, in order of preference.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train", "training"],
            Self::Validation => &["validation", "valid", "val", "dev", "eval", "test"],
        }
    }
}

/// The files that hold a folder's `split`. If `path` is a file, it is the only one.
pub(crate) fn data_files(path: &Path, split: Split) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let with_subfolders =
        |root: PathBuf| once(root.clone()).chain(split.names().iter().map(move |name| root.join(name)));
    let folders = [path.to_owned(), path.join("data")].into_iter().flat_map(with_subfolders);
    for folder in folders.filter(|folder| folder.is_dir()) {
        let files = files_in(&folder, split).with_context(|| format!("cannot read {}", folder.display()))?;
        if let Some(first) = files.first() {
            let more = if files.len() > 1 { format!(" and {} more", files.len() - 1) } else { String::new() };
            log::info!("reading {}{more}", first.display());
            return Ok(files);
        }
    }
    bail!(
        "{} is a folder with no metadata.jsonl, metadata.csv or Parquet files for {:?}; name the data file itself",
        path.display(),
        split.names()[0]
    )
}

/// Reads one of [`data_files`]. If it lists images in several splits' subfolders, only the rows of `split` are kept.
pub(crate) fn read_split(file: &Path, split: Split, options: &ReadOptions) -> Result<Records<'static>> {
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    if !name_of(file).starts_with("metadata.")
        || file.parent().and_then(|folder| split_name(&name_of(folder))).is_some()
    {
        return super::read(file, options);
    }
    let records = super::read(file, options)?.map_while(Result::ok);
    let splits = Vec::from_iter(records.map(|record| split_of(&record, options)));
    let present = BTreeSet::from_iter(splits.iter().flatten().copied());
    // A lone `valid` or `dev` among other folders is more likely a class of images than a split.
    let has_held_out_part = splits.contains(&None) && present.iter().any(|name| ["test", "validation"].contains(name));
    if present.len() < 2 && !has_held_out_part {
        return super::read(file, options);
    }
    // Images in no split's subfolder are trained on.
    let takes_rest = matches!(split, Split::Train);
    let chosen = split.names().iter().copied().find(|name| present.contains(name));
    if chosen.is_none() && !(takes_rest && splits.contains(&None)) {
        bail!("its images are in {present:?}, and none in {:?}; name the file itself to read all", split.names()[0]);
    }
    let is_kept =
        Vec::from_iter(splits.iter().map(|&split| if split.is_some() { split == chosen } else { takes_rest }));
    let count = is_kept.iter().filter(|kept| **kept).count();
    let name = chosen.unwrap_or("train");
    log::info!("taking the {count} of its {} records that are for {name:?}", splits.len());
    let mut is_kept = is_kept.into_iter();
    Ok(Box::new(super::read(file, options)?.filter(move |_| is_kept.next().unwrap_or(true))))
}

/// The split whose subfolder holds the record's first image.
fn split_of(record: &Record, options: &ReadOptions) -> Option<&'static str> {
    let columns = record.value.as_ref().ok()?.members().iter().filter(|(name, _)| is_image_column(name, options));
    let mut paths = columns.filter_map(|(_, value)| value.items().first().unwrap_or(value).as_text());
    let path = paths.find(|path| path.contains(['/', '\\']) && !path.contains(':') && !path.starts_with('/'))?;
    path.rsplit_once(['/', '\\'])?.0.split(['/', '\\']).find_map(split_name)
}

/// The split that a folder's name stands for, such as `train` for `Train2017`.
fn split_name(folder: &str) -> Option<&'static str> {
    let word = folder.trim_matches(|letter: char| !letter.is_alphabetic());
    let names = [Split::Train, Split::Validation].into_iter().flat_map(Split::names);
    names.copied().find(|name| word.eq_ignore_ascii_case(name))
}

fn files_in(folder: &Path, split: Split) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if (name.starts_with("metadata.") || name.ends_with(".parquet")) && !name.starts_with('.') {
            files.push((name, entry.path()));
        }
    }
    files.sort();
    let pick = |test: &dyn Fn(&str) -> bool| {
        Vec::from_iter(files.iter().filter(|(name, _)| test(name)).map(|(_, path)| path.clone()))
    };
    match &pick(&|name| ["metadata.jsonl", "metadata.csv", "metadata.parquet"].contains(&name))[..] {
        [] => {}
        [only] => return Ok(vec![only.clone()]),
        _ => bail!("it has several metadata files; name one of them"),
    }
    let shards_of = |word: &str| {
        pick(&|name| name.ends_with(".parquet") && name.split(|c: char| !c.is_alphabetic()).any(|part| part == word))
    };
    let shards = |split: Split| split.names().iter().map(|name| shards_of(name)).find(|shards| !shards.is_empty());
    Ok(match (shards(Split::Train), shards(Split::Validation)) {
        (None, None) => pick(&|name| name.ends_with(".parquet")),
        _ => shards(split).unwrap_or_default(),
    })
}
