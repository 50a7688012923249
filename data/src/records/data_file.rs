//! What every file format gives: records that can be read more than once.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::value::Value;

pub(crate) struct Record {
    /// What follows the file's name in a message, such as `:12`.
    pub(crate) place: String,
    pub(crate) value: Result<Value>,
}

/// An `Err` item is a fault of the whole file, after which the caller must stop: later records cannot be found.
pub(crate) type Records = Box<dyn Iterator<Item = Result<Record>>>;

pub(crate) struct DataFile {
    pub(crate) path: PathBuf,
    /// Where the records' relative paths start.
    pub(crate) folder: PathBuf,
    /// As `check` prints it.
    pub(crate) format: &'static str,
    pub(crate) is_sheet: bool,
    pub(super) read: Box<dyn Fn() -> Result<Records>>,
}

impl DataFile {
    pub(super) fn new(path: &Path, format: &'static str, read: impl Fn() -> Result<Records> + 'static) -> Self {
        let folder = path.parent().unwrap_or(path).to_owned();
        Self { path: path.to_owned(), folder, format, is_sheet: false, read: Box::new(read) }
    }

    /// Starts at the first record. An earlier stream must not be read further.
    pub(crate) fn records(&self) -> Result<Records> {
        (self.read)()
    }

    /// The values up to the file's first fault. It is for a survey: reading the records again reports the faults.
    pub(crate) fn values(&self) -> Result<impl Iterator<Item = Value> + use<>> {
        Ok(self.records()?.map_while(Result::ok).flat_map(|record| record.value))
    }

    /// How an error about the whole file starts.
    pub(crate) fn unreadable(path: &Path) -> String {
        format!("cannot read the data file {}", path.display())
    }
}

pub(super) fn stream(mut next_record: impl FnMut() -> Result<Option<Record>> + 'static) -> Records {
    Box::new(std::iter::from_fn(move || next_record().transpose()))
}
