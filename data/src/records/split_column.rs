//! A column that says of each record whether it is for training, for validation or for testing.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::data_file::DataFile;
use super::splits::{Split, split_name};
use crate::ReadOptions;
use crate::columns::{is_answer_column, is_one_of, is_task};
use crate::value::{Value, excerpt};

const NAMES: &[&str] =
    &["split", "data_split", "dataset_split", "split_name", "train_test", "train_test_split", "train_val_test"];
/// These hold other things too, so only a split's whole name counts in them.
const LOOSE_NAMES: &[&str] = &["set", "subset", "partition", "fold", "usage", "dataset", "phase"];
/// Columns of true and false, with the part that each of the two means. `is_valid` is as often a field.
const FLAGS: [(&[&str], [Part; 2]); 3] = [
    (&["is_train", "is_training"], [Part::Train, Part::Test]),
    (&["is_val", "is_validation", "is_eval"], [Part::Validation, Part::Train]),
    (&["is_test", "is_testing", "is_holdout"], [Part::Test, Part::Train]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Train,
    Validation,
    Test,
}

impl Part {
    /// By the name's start, as data sets have `trainval`, `restval`, `testA` and `testmini`.
    fn of(name: &str) -> Option<Self> {
        let name = name.trim().to_lowercase();
        let starts: [(&[&str], _); 3] = [
            (&["train", "restval"], Self::Train),
            (&["val", "dev", "eval"], Self::Validation),
            (&["test", "hold", "held"], Self::Test),
        ];
        starts.iter().find(|(starts, _)| starts.iter().any(|start| name.starts_with(start))).map(|(_, part)| *part)
    }

    fn of_flag(column: &str, value: &Value) -> Option<Self> {
        let (_, [if_true, if_false]) = FLAGS.iter().find(|(names, _)| is_one_of(column, names))?;
        let (Value::Text(text) | Value::Literal(text)) = value else { return None };
        match text.trim().to_lowercase().as_str() {
            "true" | "yes" | "y" | "x" | "1" | "1.0" => Some(*if_true),
            "false" | "no" | "n" | "0" | "0.0" => Some(*if_false),
            _ => None,
        }
    }
}

pub(crate) struct SplitColumn {
    name: String,
    /// `None` keeps all records.
    chosen: Option<Part>,
}

/// A record's columns. Label Studio keeps those of the imported table in `data`.
fn columns(record: &mut Value) -> Option<&mut Vec<(String, Value)>> {
    let Value::Object(members) = record else { return None };
    if !is_task(members) {
        return Some(members);
    }
    columns(&mut members.iter_mut().find(|(name, _)| name == "data")?.1)
}

impl SplitColumn {
    /// The name of the record's column that names a split, if it has one.
    pub(crate) fn name_in(record: &mut Value, options: &ReadOptions) -> Option<String> {
        let (name, _) = columns(record)?.iter().find(|(name, value)| {
            let text = value.as_text().unwrap_or_default();
            let names_split = (is_one_of(name, NAMES) && Part::of(text).is_some())
                || (is_one_of(name, LOOSE_NAMES) && split_name(text).is_some())
                || Part::of_flag(name, value).is_some();
            names_split && !is_answer_column(name, options)
        })?;
        Some(name.clone())
    }

    /// Counts the parts in the column `name` of the `files` of `path`, and chooses the one for `split`.
    pub(crate) fn survey(name: String, files: &[DataFile], path: &Path, split: Split) -> Result<Self> {
        let mut column = Self { name, chosen: None };
        let mut counts = [0; 3];
        for file in files {
            let parts = file.values()?.flat_map(|mut record| column.take_part(&mut record));
            parts.for_each(|part| counts[part as usize] += 1);
        }
        let wanted: &[_] = if split == Split::Train { &[Part::Train] } else { &[Part::Validation, Part::Test] };
        column.chosen = wanted.iter().copied().find(|&part| counts[part as usize] > 0);
        let path = path.display();
        let name = excerpt(&column.name);
        ensure!(
            column.chosen.is_some() || split == Split::Validation,
            "{path}: {name:?} says that none of its records is for training; to train on them, remove that column"
        );
        let total: usize = counts.iter().sum();
        if let Some(part) = column.chosen.filter(|&part| counts[part as usize] < total) {
            let purpose = ["training", "validation", "testing"][part as usize];
            log::info!(
                "{path}: taking the {} of its {total} records whose {name:?} is for {purpose}",
                counts[part as usize]
            );
        }
        Ok(column)
    }

    /// Removes the column from the record, and returns whether the record is in the chosen part.
    pub(crate) fn keeps(&self, record: &mut Value) -> Result<bool> {
        let part = self.take_part(record)?;
        Ok(self.chosen.is_none_or(|chosen| chosen == part))
    }

    /// A record that names no part is for training.
    fn take_part(&self, record: &mut Value) -> Result<Part> {
        let taken = columns(record).and_then(|columns| columns.extract_if(.., |(name, _)| *name == self.name).last());
        match taken.filter(|(_, value)| !value.is_blank()) {
            None => Ok(Part::Train),
            Some((name, value)) => Part::of_flag(&name, &value).or(value.as_text().and_then(Part::of)).with_context(|| {
                format!("{:?} is {}; it must be \"train\", \"validation\" or \"test\", or the column must have another name", excerpt(name), excerpt(&value))
            }),
        }
    }
}
