//! The names of a data set's parts, and the rows of a metadata file that belong to one.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, bail};

use super::data_file::{DataFile, Record};
use crate::ReadOptions;
use crate::columns::{is_image_column, is_one_of};

/// Words that go with a split's name, and say nothing of the documents.
const PLAIN_WORDS: &[&str] = &["data", "dataset", "set", "split", "sheet", "labels", "images", "examples", "samples"];

/// Which part of a data set is meant, where it has several.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    Train,
    Validation,
}

impl Split {
    /// The split's names, in order of preference.
    pub(super) fn names(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train", "training"],
            Self::Validation => &["validation", "valid", "val", "dev", "eval", "test", "testing"],
        }
    }

    /// Whether a name, such as `test_images`, is that of the other split.
    pub(super) fn excludes(self, name: &str) -> bool {
        split_in(name).is_some_and(|name| !self.names().contains(&name))
    }
}

/// The split that a whole name stands for, such as `train` for `Train2017`.
pub(super) fn split_name(name: &str) -> Option<&'static str> {
    let word = name.trim_matches(|letter: char| !letter.is_alphabetic());
    let names = [Split::Train, Split::Validation].into_iter().flat_map(Split::names);
    names.copied().find(|name| word.eq_ignore_ascii_case(name))
}

/// The split that one of a name's words stands for, such as `train` for `_annotations.train.jsonl`.
pub(super) fn split_in(name: &str) -> Option<&'static str> {
    name.split(|letter: char| !letter.is_alphabetic()).find_map(split_name)
}

/// Whether a name has no words but a split's and those of [`PLAIN_WORDS`]: `test_data`, and not `Blood test`.
pub(super) fn is_only_split(name: &str) -> bool {
    let mut words = name.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty());
    words.all(|word| split_name(word).is_some() || is_one_of(word, PLAIN_WORDS))
}

/// The split's sheet, or else the first that is no other split's. A name such as `Train tickets` is a split's only if
/// another sheet is named for the other split.
pub(super) fn sheet_of(names: &[String], split: Split) -> Option<&String> {
    let has_both = [Split::Train, Split::Validation].iter().all(|split| names.iter().any(|name| split.excludes(name)));
    let is_split = |name: &str| has_both || is_only_split(name);
    let own =
        split.names().iter().find_map(|word| names.iter().find(|name| split_in(name) == Some(word) && is_split(name)));
    own.or(names.iter().find(|name| !(split.excludes(name) && is_split(name)))).or(names.first())
}

/// If a folder's one data file lists images in several splits' subfolders, keeps only the rows of `split`.
pub(super) fn by_image_folder(file: DataFile, split: Split, options: &ReadOptions) -> Result<DataFile> {
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name_of(&file.path);
    let is_shard = !name.starts_with("metadata.") && [".parquet", ".arrow"].iter().any(|end| name.ends_with(end));
    if is_shard || split_in(&name).or(split_name(&name_of(&file.folder))).is_some() {
        return Ok(file);
    }
    let splits = Vec::from_iter(file.records()?.map_while(Result::ok).map(|record| split_of(&record, options)));
    let present = BTreeSet::from_iter(splits.iter().flatten().copied());
    // A lone `valid` or `dev` among other folders is more likely a class of images than a split.
    let has_held_out_part = splits.contains(&None) && present.iter().any(|name| ["test", "validation"].contains(name));
    if present.len() < 2 && !has_held_out_part {
        return Ok(file);
    }
    // Images in no split's subfolder are trained on.
    let takes_rest = split == Split::Train;
    let chosen = split.names().iter().copied().find(|name| present.contains(name));
    if chosen.is_none() && !(takes_rest && splits.contains(&None)) {
        bail!("its images are in {present:?}, and none in {:?}; name the file itself to read all", split.names()[0]);
    }
    let is_kept =
        Rc::<[bool]>::from_iter(splits.iter().map(|&split| if split.is_some() { split == chosen } else { takes_rest }));
    let count = is_kept.iter().filter(|kept| **kept).count();
    log::info!("taking the {count} of its {} records that are for {:?}", splits.len(), chosen.unwrap_or("train"));
    let read_all = file.read;
    let read = Box::new(move || {
        let is_kept = is_kept.clone();
        let kept = read_all()?.enumerate().filter(move |(index, _)| is_kept.get(*index) != Some(&false));
        Ok(Box::new(kept.map(|(_, record)| record)) as _)
    });
    Ok(DataFile { read, ..file })
}

/// The split whose subfolder holds the record's first image.
fn split_of(record: &Record, options: &ReadOptions) -> Option<&'static str> {
    let columns = record.value.as_ref().ok()?.members().iter().filter(|(name, _)| is_image_column(name, options));
    let mut paths = columns.filter_map(|(_, value)| value.items().first().unwrap_or(value).as_text());
    let path = paths.find(|path| path.contains(['/', '\\']) && !path.contains(':') && !path.starts_with('/'))?;
    path.rsplit_once(['/', '\\'])?.0.split(['/', '\\']).find_map(split_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sheet_that_is_named_for_its_documents_is_no_split() {
        for (names, training, validation) in [
            (["Hotels", "Train tickets"], "Hotels", "Hotels"),
            (["Test results", "Old"], "Test results", "Test results"),
            (["Test set", "Invoices"], "Invoices", "Test set"),
            (["Notes", "training_data"], "training_data", "Notes"),
            (["Invoices (test)", "Invoices (train)"], "Invoices (train)", "Invoices (test)"),
        ] {
            let names = names.map(String::from);
            assert_eq!(sheet_of(&names, Split::Train).unwrap(), training);
            assert_eq!(sheet_of(&names, Split::Validation).unwrap(), validation);
        }
    }
}
