//! The output as JSONL, which grows line by line. Lines that an earlier attempt has written stay in place.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::journal::Journal;

pub(super) struct Lines {
    path: PathBuf,
    file: File,
    /// Of this attempt's lines.
    hasher: blake3::Hasher,
}

impl Lines {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        Ok(Self { path: path.to_owned(), file, hasher: blake3::Hasher::new() })
    }

    pub(super) fn push(&mut self, line: &str, journal: &mut Journal) -> Result<()> {
        let mut present = vec![0; line.len()];
        if self.file.read_exact_at(&mut present, self.hasher.count()).is_ok() && present == line.as_bytes() {
            self.hasher.update(&present);
            return Ok(());
        }
        self.drop_rest(journal)?;
        journal.announce(self.hasher.finalize(), self.hasher.update(line.as_bytes()).finalize())?;
        Ok(self.file.write_all(line.as_bytes())?)
    }

    /// Cuts off what follows this attempt's lines, unless a person has changed the file.
    fn drop_rest(&self, journal: &mut Journal) -> Result<()> {
        let file = self.file.metadata()?;
        let is_in_place = self.path.metadata().is_ok_and(|named| named.ino() == file.ino());
        ensure!(
            is_in_place && file.len() >= self.hasher.count(),
            "it was changed meanwhile; move it away, and start again"
        );
        if file.len() > self.hasher.count() {
            journal.announce(journal.unedited_digest()?, self.hasher.finalize())?;
            self.file.set_len(self.hasher.count())?;
        }
        Ok(())
    }

    pub(super) fn finish(self, journal: &mut Journal) -> Result<()> {
        self.drop_rest(journal)?;
        self.file.sync_all()?;
        journal.announce(self.hasher.finalize(), self.hasher.finalize())
    }
}
