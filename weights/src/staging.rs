//! An output folder that appears whole or not at all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{files, human_bytes};

const PARTIAL: &str = ".vlft-partial";

/// A hidden folder that is deleted unless it is published. After a kill, the next attempt empties it.
pub(crate) struct Staging {
    folder: PathBuf,
    destination: PathBuf,
    /// Held while this process writes.
    lock: File,
}

impl Staging {
    pub(crate) fn create(destination: &Path) -> Result<Self> {
        let place = destination.display();
        // A folder that exists may be a mount point or a shell's working directory, and so cannot be replaced.
        let folder = if destination.symlink_metadata().is_ok() {
            let is_empty = destination.read_dir().is_ok_and(|all| all.flatten().all(|one| one.file_name() == PARTIAL));
            ensure!(is_empty, "{place} exists already; name a new or empty folder");
            destination.join(PARTIAL)
        } else {
            let name = destination.file_name().with_context(|| format!("{place} is no name for a folder"))?;
            destination.with_file_name(format!(".{}{PARTIAL}", name.display()))
        };
        files::create_folder(&folder)?;
        let lock = File::open(&folder).with_context(|| format!("cannot open {}", folder.display()))?;
        let is_taken = matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, "another vlft is writing {place}; wait for it, or choose another folder");
        for stale in entries(&folder)? {
            let removed = if stale.is_dir() { fs::remove_dir_all(&stale) } else { fs::remove_file(&stale) };
            removed.with_context(|| format!("cannot remove {}", stale.display()))?;
        }
        Ok(Self { folder, destination: destination.to_owned(), lock })
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    /// Fails now, and not after an hour of writing.
    pub(crate) fn ensure_room(&self, bytes: u64) -> Result<()> {
        let disk = rustix::fs::fstatvfs(&self.lock).ok().filter(|disk| disk.f_blocks > 0);
        let free = disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        let place = self.destination.display();
        let [needed, left] = [bytes, free].map(human_bytes);
        ensure!(bytes <= free, "{place} needs {needed}, and its disk has {left} free; make room, or choose another");
        Ok(())
    }

    /// `last` is the file without which no tool takes the folder for a model or an adapter.
    pub(crate) fn publish(self, last: &str) -> Result<()> {
        let publish = || {
            self.lock.sync_all()?;
            if !self.folder.starts_with(&self.destination) {
                return Ok(fs::rename(&self.folder, &self.destination)?);
            }
            let mut paths = entries(&self.folder)?;
            paths.sort_by_key(|path| path.ends_with(last));
            for path in paths {
                fs::rename(&path, self.destination.join(path.strip_prefix(&self.folder)?))?;
            }
            anyhow::Ok(())
        };
        publish().with_context(|| format!("cannot write {}", self.destination.display()))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Whatever error led here is the one to report.
        fs::remove_dir_all(&self.folder).ok();
    }
}

/// In alphabetical order.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = folder.read_dir().and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}
