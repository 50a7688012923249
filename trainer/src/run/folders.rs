//! Writing, renaming and deleting folders so that a kill leaves none half done, and no file of the user's is lost.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vlft_weights::files;

/// The temporary name of a folder that is being written or deleted.
pub(super) const PARTIAL: &str = ".vlft-partial";

/// Renames `path` to `path.set-aside-N`, with the first unused `N`, and returns the new path.
pub(super) fn set_aside(path: &Path) -> Result<PathBuf> {
    let mut names = (1..).map(|number| path.with_added_extension(format!("set-aside-{number}")));
    let aside = names.find(|name| !name.exists()).unwrap_or_default();
    rename(path, &aside)?;
    log::warn!("moved {} to {}", path.display(), aside.display());
    Ok(aside)
}

pub(super) fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))
}

/// Deletes the files whose names match, and then the folder if it is empty.
pub(super) fn remove_files(folder: &Path, matches: impl Fn(&str) -> bool) -> Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(&matches) {
            fs::remove_file(entry.path()).with_context(|| format!("cannot delete {}", entry.path().display()))?;
        }
    }
    fs::remove_dir(folder).ok();
    Ok(())
}

pub(super) fn remove_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot delete {}", folder.display()))?;
    }
    Ok(())
}

/// `fill` writes into a temporary folder, which is renamed to `folder` once it is complete and synced to the disk.
pub(crate) fn write_atomically(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let parent = folder.parent().unwrap_or(folder);
    let partial = parent.join(PARTIAL);
    remove_folder(&partial)?;
    files::create_folder(&partial)?;
    if let Err(error) = fill(&partial) {
        // Gives the space back on a full disk. The first error is the one to report.
        remove_folder(&partial).ok();
        return Err(error);
    }
    let publish = || {
        File::open(&partial)?.sync_all()?;
        fs::rename(&partial, folder)?;
        File::open(parent)?.sync_all()
    };
    publish().with_context(|| format!("cannot write {}", folder.display()))
}

/// Replaces `path` atomically by what `fill` writes, once that is on the disk.
pub(crate) fn replace_file(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let partial = path.with_added_extension(&PARTIAL[1..]);
    let file = File::options().read(true).write(true).create(true).truncate(true).open(&partial)?;
    if let Ok(replaced) = path.metadata() {
        file.set_permissions(replaced.permissions())?;
    }
    let written = fill(&file).and_then(|()| Ok(file.sync_all()?)).and_then(|()| rename(&partial, path));
    // The first error is the one to report.
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}
