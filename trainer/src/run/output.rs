//! Changes to the output folder. Only rank 0 makes them.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use vlft_weights::{Adapter, files};

use super::checkpoint::is_checkpoint_file;
use super::folders::{PARTIAL, remove_files, remove_folder, rename, set_aside, write_atomically};
use super::{
    CACHE, CHECKPOINTS, CLEARING, MERGED, METRICS, REPORT_MARK, adapter_files, adapter_folder, checkpoint_folders,
    checkpoints, drafts, has_adapter, holds_a_run, is_being_cleared, predictions, remove_cache,
};
use crate::inputs::metadata::digest;
use crate::resolve::ResolvedConfig;

/// A complete adapter that has not been moved to `adapter/` yet.
const STAGED: &str = ".vlft-adapter";

/// The output folder, locked against other runs until this is dropped.
pub(crate) struct Output {
    pub(crate) folder: PathBuf,
    /// This run created the folder, and so removes it if it stays empty.
    is_new: bool,
    _lock: File,
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.is_new {
            fs::remove_dir(&self.folder).ok();
        }
    }
}

impl Output {
    pub(crate) fn lock(folder: &Path) -> Result<Self> {
        let has_parent = folder.parent().is_some_and(|parent| fs::create_dir_all(parent).is_ok());
        let is_new = has_parent && fs::create_dir(folder).is_ok();
        files::create_folder(folder)?;
        let lock = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("another run is writing to {}; stop it, or set another train.output_dir", folder.display())
            }
            Err(TryLockError::Error(error)) => {
                log::warn!("cannot lock {} against other runs: {error}", folder.display())
            }
        }
        Ok(Self { folder: folder.to_owned(), is_new, _lock: lock })
    }

    pub(crate) fn checkpoint_folder(&self, step: usize) -> PathBuf {
        self.folder.join(CHECKPOINTS).join(format!("step-{step}"))
    }

    pub(crate) fn report(&self) -> PathBuf {
        self.folder.join("report.html")
    }

    /// Deletes the feature caches of all ranks, as a rank that was killed has left its cache behind.
    pub(crate) fn remove_caches(&self) -> Result<()> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let rank_of = |name: &str| name.strip_prefix(CACHE)?.strip_prefix('-')?.parse().ok();
        let others = entries.filter_map(|entry| rank_of(entry.file_name().to_str()?));
        others.chain([0]).try_for_each(|rank| remove_cache(&self.folder, rank))
    }

    /// Deletes what an earlier run wrote, and nothing else. A model merged from its adapter is set aside.
    pub(crate) fn clear(&self) -> Result<()> {
        let had_run = holds_a_run(&self.folder) || is_being_cleared(&self.folder);
        let mark = self.folder.join(CLEARING);
        files::write(&mark, &[])?;
        checkpoint_folders(&self.folder).iter().try_for_each(|(_, folder)| remove_checkpoint(folder))?;
        self.remove_caches()?;
        predictions::remove(&self.folder)?;
        let may_delete_card = adapter_files::may_replace_card(&adapter_folder(&self.folder));
        remove_files(&adapter_folder(&self.folder), |name| {
            adapter_files::FILES.contains(&name) || name == adapter_files::CARD && may_delete_card
        })?;
        if had_run {
            self.set_merge_aside()?;
        }
        remove_files(&self.folder, |name| [METRICS, drafts::FILE].contains(&name))?;
        fs::remove_file(&mark).with_context(|| format!("cannot delete {}", mark.display()))
    }

    /// Otherwise the printed `vllm serve` command would serve the merge of an adapter that has been replaced.
    fn set_merge_aside(&self) -> Result<()> {
        let merged = self.folder.join(MERGED);
        if merged.join("config.json").exists() {
            set_aside(&merged)?;
        }
        Ok(())
    }

    /// Deletes all checkpoints but the newest `limit` and that of the step `best`. A `limit` of 0 keeps all.
    pub(crate) fn prune(&self, limit: usize, best: Option<usize>) -> Result<()> {
        let older = checkpoints(&self.folder).into_iter().skip(if limit == 0 { usize::MAX } else { limit });
        older.filter(|&(step, _)| Some(step) != best).try_for_each(|(_, folder)| remove_checkpoint(&folder))
    }

    /// `fill` writes the final adapter. An existing one with other weights is set aside. One with the same weights is
    /// updated in place, which keeps the user's files beside it.
    pub(crate) fn write_adapter(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let folder = adapter_folder(&self.folder);
        let staged = self.folder.join(STAGED);
        remove_folder(&staged)?;
        write_atomically(&staged, fill)?;
        let [old, new] = [&folder, &staged].map(|adapter| digest(&adapter.join(Adapter::WEIGHTS)).ok());
        if old != new {
            self.set_adapter_aside()?;
        }
        if folder.exists() {
            let card = adapter_files::may_replace_card(&folder).then_some(adapter_files::CARD);
            for name in adapter_files::FILES.into_iter().chain(card) {
                rename(&staged.join(name), &folder.join(name))?;
            }
            remove_folder(&staged)?;
        } else {
            rename(&staged, &folder)?;
        }
        Ok(folder)
    }

    /// Renames the checkpoints after `step`, so that a resume does not take them for this run's.
    pub(crate) fn set_aside_after(&self, step: usize) -> Result<()> {
        let mut later = checkpoints(&self.folder).into_iter().filter(|&(later, _)| later > step);
        later.try_for_each(|(_, path)| set_aside(&path).map(drop))
    }

    /// Renames a finished adapter and its answers, so that nothing takes them for the result of the run that continues.
    pub(crate) fn set_adapter_aside(&self) -> Result<()> {
        if has_adapter(&self.folder) {
            self.set_merge_aside()?;
            let answers = predictions::of_eval(&self.folder);
            answers.exists().then(|| set_aside(&answers)).transpose()?;
            set_aside(&adapter_folder(&self.folder))?;
        }
        Ok(())
    }

    /// Deletes what a kill has left half written, and sets aside a report.html that vlft did not write.
    pub(crate) fn clean_up(&self) -> Result<()> {
        let is_from_vlft = |page: String| page.contains(REPORT_MARK);
        if self.report().exists() && !fs::read_to_string(self.report()).is_ok_and(is_from_vlft) {
            set_aside(&self.report())?;
        }
        remove_folder(&self.folder.join(CHECKPOINTS).join(PARTIAL))?;
        remove_folder(&self.folder.join(PARTIAL))?;
        remove_folder(&self.folder.join(STAGED))
    }

    pub(crate) fn write_config(&self, config: &ResolvedConfig) -> Result<()> {
        files::write(&self.folder.join("resolved-config.toml"), toml::to_string(config)?.as_bytes())
    }
}

/// The folder is renamed first, so that a kill never leaves half a checkpoint. Files that the user put in it are kept.
fn remove_checkpoint(folder: &Path) -> Result<()> {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    if folder.is_dir() && entries.all(|entry| entry.file_name().to_str().is_some_and(is_checkpoint_file)) {
        let partial = folder.with_file_name(PARTIAL);
        remove_folder(&partial)?;
        rename(folder, &partial)?;
        return remove_folder(&partial);
    }
    log::warn!("{} has files that vlft did not write, so they are kept", folder.display());
    remove_files(&set_aside(folder)?, is_checkpoint_file)
}
