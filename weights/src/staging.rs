//! An output folder that appears whole or not at all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{files, human_bytes};

const PARTIAL: &str = ".vlft-partial";

/// A hidden folder to write into, which is deleted unless it is published. If a killed process leaves one behind, the
/// next attempt at the same destination empties it.
pub struct Staging {
    folder: PathBuf,
    destination: PathBuf,
    /// The open folder, locked against other processes.
    lock: File,
}

impl Staging {
    /// `destination` must be absent or empty.
    pub fn create(destination: &Path) -> Result<Self> {
        let shown = destination.display();
        // A folder that exists may be a mount point or a shell's working directory, and so cannot be replaced.
        let folder = if destination.symlink_metadata().is_ok() {
            let is_empty =
                destination.read_dir().is_ok_and(|entries| entries.flatten().all(|entry| entry.file_name() == PARTIAL));
            ensure!(is_empty, "{shown} exists already; name a new or empty folder");
            destination.join(PARTIAL)
        } else {
            let name = destination.file_name().with_context(|| format!("{shown} is no name for a folder"))?;
            destination.with_file_name(format!(".{}{PARTIAL}", name.display()))
        };
        files::create_folder(&folder)?;
        let lock = File::open(&folder).with_context(|| format!("cannot open {}", folder.display()))?;
        let is_taken = matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, "another vlft is writing {shown}; wait for it, or choose another folder");
        for stale in files::list(&folder)? {
            let removed = if stale.is_dir() { fs::remove_dir_all(&stale) } else { fs::remove_file(&stale) };
            removed.with_context(|| format!("cannot remove {}", stale.display()))?;
        }
        Ok(Self { folder, destination: destination.to_owned(), lock })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    /// Fails if the disk has less than `bytes` free, so that a long write does not fail near its end.
    pub fn ensure_room(&self, bytes: u64) -> Result<()> {
        let disk = rustix::fs::fstatvfs(&self.lock).ok().filter(|disk| disk.f_blocks > 0);
        let free = disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        let shown = self.destination.display();
        let [needed, left] = [bytes, free].map(human_bytes);
        ensure!(bytes <= free, "{shown} needs {needed}, and its disk has {left} free; make room, or choose another");
        Ok(())
    }

    /// Moves the files to the destination. Into an existing folder they go one by one, and `last` after the others: it
    /// is the file by which tools recognise the folder as a model or an adapter.
    pub fn publish(self, last: &str) -> Result<()> {
        let publish = || {
            self.lock.sync_all()?;
            if self.folder.starts_with(&self.destination) {
                let mut paths = files::list(&self.folder)?;
                paths.sort_by_key(|path| path.ends_with(last));
                for path in paths {
                    fs::rename(&path, self.destination.join(path.strip_prefix(&self.folder)?))?;
                }
            } else {
                fs::rename(&self.folder, &self.destination)?;
            }
            // A rename survives a power cut only once the parent folder is synced.
            anyhow::Ok(File::open(self.folder.with_file_name("."))?.sync_all()?)
        };
        publish().with_context(|| format!("cannot write {}", self.destination.display()))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A failure here must not hide the error that caused the drop.
        fs::remove_dir_all(&self.folder).ok();
    }
}
