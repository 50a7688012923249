//! What a folder holds for a split: the files that `datasets` laid out, label files, or one other data file.

use std::iter::once;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::label_files::LabelFiles;
use super::splits::{Split, split_in};
use crate::ReadOptions;
use crate::limits::FOLDER_ENTRIES;
use crate::value::excerpt;

const METADATA: [&str; 3] = ["metadata.jsonl", "metadata.csv", "metadata.parquet"];
const EXTENSIONS: [&str; 10] = ["jsonl", "ndjson", "json", "csv", "tsv", "xlsx", "xlsm", "xls", "ods", "arrow"];
/// These describe a data set, and hold no records.
const DESCRIPTIONS: [&str; 4] = ["dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json"];

pub(super) enum Contents {
    /// At least one.
    DataFiles(Vec<PathBuf>),
    LabelFiles(LabelFiles),
}

/// A folder's entries that are not hidden, in order. Office marks an open workbook with a `~$` file beside it.
struct Listing {
    folder: PathBuf,
    /// Each with its name in lower case.
    entries: Vec<(String, PathBuf)>,
}

pub(super) fn contents(path: &Path, split: Split, options: &ReadOptions) -> Result<Contents> {
    let unreadable = || format!("cannot read the folder {}", path.display());
    let roots = [path.to_owned(), path.join("data")].into_iter().filter(|root| root.is_dir());
    let roots = roots.map(Listing::new).collect::<Result<Vec<_>>>().with_context(unreadable)?;
    let own = roots.iter().map(|root| root.subfolder(split)).collect::<Result<Vec<_>>>().with_context(unreadable)?;
    for listing in roots.iter().zip(&own).flat_map(|(root, own)| once(root).chain(own)) {
        let files = listing.of_datasets(split).with_context(|| format!("cannot read {}", listing.folder.display()))?;
        if !files.is_empty() {
            return Ok(Contents::DataFiles(files));
        }
    }
    // From here on a split's own subfolder comes first: a file beside it may only list the classes.
    let mut undecided = Vec::new();
    let listings = Vec::from_iter(own.iter().flatten().chain(&roots));
    for listing in &listings {
        let files = listing.other_data_files(split);
        let is_named_as_data = |file: &&PathBuf| {
            let name = name_of(file);
            !name.ends_with(".json")
                && (split_in(&name).is_some() || name.contains("annotation") || name.contains("label"))
        };
        if let [file] = Vec::from_iter(files.iter().filter(is_named_as_data))[..] {
            return Ok(Contents::DataFiles(vec![file.clone()]));
        }
        if let Some(labels) = LabelFiles::inside(&listing.folder, split, options)? {
            let mut passed_over = files.iter().filter(|file| !name_of(file).ends_with(".json"));
            if let Some(file) = passed_over.next() {
                log::warn!("reading the label files, and not {}; to read that, name the file itself", file.display());
            }
            return Ok(Contents::LabelFiles(labels));
        }
        if !files.is_empty() {
            undecided = files;
            break;
        }
    }
    // A lone JSON file may be a label too.
    let is_settled = matches!(&undecided[..], [file] if !name_of(file).ends_with(".json"));
    if !is_settled && let Some(labels) = LabelFiles::with_siblings(path, split, options)? {
        return Ok(Contents::LabelFiles(labels));
    }
    let path = path.display();
    let names = Vec::from_iter(undecided.iter().map(|file| file.file_name().unwrap_or_default()));
    match names.len() {
        1 => Ok(Contents::DataFiles(undecided)),
        2.. => bail!(
            "{path} has several data files, {}, and no images of their names; name those that are meant, or set \
             data.image_root if they are label files",
            excerpt(format_args!("{names:?}"))
        ),
        0 => bail!(
            "{path} is a folder with no data file for {:?}, and no image that has a .json or .txt of its name; name \
             the data file itself",
            split.names()[0]
        ),
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The part of state.json that lists the shards of `save_to_disk`. Its folder may also hold cached ones.
#[derive(Deserialize)]
struct SavedState {
    _data_files: Vec<SavedShard>,
}

#[derive(Deserialize)]
struct SavedShard {
    filename: String,
}

impl Listing {
    fn new(folder: PathBuf) -> Result<Self> {
        let mut entries = Vec::new();
        for entry in folder.read_dir()?.take(FOLDER_ENTRIES + 1) {
            let path = entry?.path();
            entries.push((name_of(&path), path));
        }
        ensure!(
            entries.len() <= FOLDER_ENTRIES,
            "it has more than the limit of {FOLDER_ENTRIES} files; name the data file"
        );
        entries.retain(|(name, _)| !name.starts_with(['.', '~']));
        entries.sort();
        Ok(Self { folder, entries })
    }

    fn pick(&self, test: impl Fn(&str) -> bool) -> Vec<PathBuf> {
        self.entries.iter().filter(|(name, _)| test(name)).map(|(_, path)| path.clone()).collect()
    }

    fn subfolder(&self, split: Split) -> Result<Option<Self>> {
        let mut folders = split.names().iter().flat_map(|word| self.pick(|name| name == *word));
        folders.find(|folder| folder.is_dir()).map(Self::new).transpose()
    }

    /// The files among `files` whose names have the split's. If no name has any split's, they all count.
    fn of_split(files: Vec<PathBuf>, split: Split) -> Vec<PathBuf> {
        let words = Vec::from_iter(files.iter().map(|file| split_in(&name_of(file))));
        let chosen = split.names().iter().copied().find(|name| words.contains(&Some(name)));
        if chosen.is_none() && words.iter().any(Option::is_some) {
            return Vec::new();
        }
        files.into_iter().zip(words).filter(|(_, word)| *word == chosen).map(|(file, _)| file).collect()
    }

    /// The shards of `save_to_disk`, an image folder's metadata file, or Parquet shards.
    fn of_datasets(&self, split: Split) -> Result<Vec<PathBuf>> {
        let state = self.folder.join("state.json");
        if state.is_file() && !self.pick(|name| name.ends_with(".arrow")).is_empty() {
            let SavedState { _data_files: shards } = vlft_weights::files::read_json(&state)?;
            return Ok(shards.iter().map(|shard| self.folder.join(&shard.filename)).collect());
        }
        match self.pick(|name| METADATA.contains(&name)) {
            files if files.is_empty() => Ok(Self::of_split(self.pick(|name| name.ends_with(".parquet")), split)),
            files if files.len() == 1 => Ok(files),
            _ => bail!("it has several metadata files; name one of them"),
        }
    }

    fn other_data_files(&self, split: Split) -> Vec<PathBuf> {
        let files = self.pick(|name| {
            name.rsplit_once('.').is_some_and(|(_, end)| EXTENSIONS.contains(&end)) && !DESCRIPTIONS.contains(&name)
        });
        Self::of_split(files, split)
    }
}
