//! The data files in a folder that `datasets` laid out.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

/// Which part of a folder is meant, where it has several.
#[derive(Clone, Copy)]
pub enum Split {
    Train,
    Validation,
}

impl Split {
    /// In order of preference.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train", "training"],
            Self::Validation => &["validation", "valid", "val", "dev", "eval", "test"],
        }
    }
}

/// A file stands for itself.
pub(crate) fn data_files(path: &Path, split: Split) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let subfolders = split.names().iter().chain(&["data"]).map(|name| path.join(name));
    for folder in [path.to_owned()].into_iter().chain(subfolders).filter(|folder| folder.is_dir()) {
        let files = own_files(&folder, split).with_context(|| format!("cannot read {}", folder.display()))?;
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

fn own_files(folder: &Path, split: Split) -> Result<Vec<PathBuf>> {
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
        pick(&|name| name.ends_with(".parquet") && name.split(|c: char| !c.is_alphabetic()).any(|own| own == word))
    };
    let shards = |split: Split| split.names().iter().map(|name| shards_of(name)).find(|shards| !shards.is_empty());
    Ok(match (shards(Split::Train), shards(Split::Validation)) {
        (None, None) => pick(&|name| name.ends_with(".parquet")),
        _ => shards(split).unwrap_or_default(),
    })
}
