//! The output folder as rank 0 changes it.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use vlft_weights::{Adapter, files};

use super::folders::{PARTIAL, remove, remove_own, rename, set_aside, write_whole};
use super::{
    CACHE, CHECKPOINTS, CLEARING, MERGED, METRICS, Metrics, State, adapter_files, adapter_folder, checkpoint,
    checkpoint_folders, checkpoints, has_adapter, holds_a_run, is_being_cleared, predictions, remove_cache,
};
use crate::inputs::metadata::digest;
use crate::resolve::ResolvedConfig;

/// A whole adapter that has yet to take its place.
const STAGED: &str = ".vlft-adapter";
const RESOLVED_CONFIG: &str = "resolved-config.toml";

/// The folder, locked against other runs for as long as this lives.
pub(crate) struct Output {
    folder: PathBuf,
    /// This run made it, and so removes it if it stays empty.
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

    fn adapter_folder(&self) -> PathBuf {
        adapter_folder(&self.folder)
    }

    pub(crate) fn report(&self) -> PathBuf {
        self.folder.join("report.html")
    }

    /// Also those of other ranks that were killed before they could remove their own.
    pub(crate) fn remove_cache(&self) -> Result<()> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let rank_of = |name: &str| name.strip_prefix(CACHE)?.strip_prefix('-')?.parse().ok();
        let others = entries.filter_map(|entry| rank_of(entry.file_name().to_str()?));
        others.chain([0]).try_for_each(|rank| remove_cache(&self.folder, rank))
    }

    /// Deletes what an earlier run wrote, and nothing else. A merge of its adapter is set aside.
    pub(crate) fn clear(&self) -> Result<()> {
        let had_run = holds_a_run(&self.folder) || is_being_cleared(&self.folder);
        let mark = self.folder.join(CLEARING);
        files::write(&mark, &[])?;
        checkpoint_folders(&self.folder).iter().try_for_each(|(_, folder)| remove_checkpoint(folder))?;
        self.remove_cache()?;
        predictions::remove(&self.folder)?;
        let has_own_card = adapter_files::may_replace_card(&self.adapter_folder());
        remove_own(&self.adapter_folder(), |name| {
            adapter_files::FILES.contains(&name) || name == adapter_files::CARD && has_own_card
        })?;
        if had_run {
            self.set_merge_aside()?;
        }
        remove_own(&self.folder, |name| name == METRICS)?;
        fs::remove_file(&mark).with_context(|| format!("cannot delete {}", mark.display()))
    }

    /// The printed command would go on serving it.
    fn set_merge_aside(&self) -> Result<()> {
        let merged = self.folder.join(MERGED);
        if merged.join("config.json").exists() {
            set_aside(&merged)?;
        }
        Ok(())
    }

    /// Deletes all but the newest `kept` checkpoints and that of the step `best`. With 0, all are kept.
    pub(crate) fn prune(&self, kept: usize, best: Option<usize>) -> Result<()> {
        let older = checkpoints(&self.folder).into_iter().skip(if kept == 0 { usize::MAX } else { kept });
        older.filter(|&(step, _)| Some(step) != best).try_for_each(|(_, folder)| remove_checkpoint(&folder))
    }

    /// Has `fill` write the adapter. Another that is there is set aside; the user's files beside an equal one stay.
    pub(crate) fn write_adapter(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let folder = self.adapter_folder();
        let staged = self.folder.join(STAGED);
        remove(&staged)?;
        write_whole(&staged, fill)?;
        let [old, new] = [&folder, &staged].map(|adapter| digest(&adapter.join(Adapter::WEIGHTS)).ok());
        if old != new {
            self.set_adapter_aside()?;
        }
        if folder.exists() {
            let card = adapter_files::may_replace_card(&folder).then_some(adapter_files::CARD);
            adapter_files::FILES
                .into_iter()
                .chain(card)
                .try_for_each(|name| rename(&staged.join(name), &folder.join(name)))?;
            remove(&staged)?;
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

    /// The same for a finished adapter, which an evaluation would take for this run's.
    pub(crate) fn set_adapter_aside(&self) -> Result<()> {
        if has_adapter(&self.folder) {
            self.set_merge_aside()?;
            set_aside(&self.adapter_folder())?;
        }
        Ok(())
    }

    /// Starts the metrics anew from `history`, and deletes what a kill has left half done.
    pub(crate) fn begin(&self, state: &State, history: String) -> Result<Metrics> {
        if self.report().exists() && !is_own_report(&self.report()) {
            set_aside(&self.report())?;
        }
        let checkpoints = self.folder.join(CHECKPOINTS);
        [checkpoints.join(PARTIAL), self.folder.join(PARTIAL), self.folder.join(STAGED)]
            .iter()
            .try_for_each(|path| remove(path))?;
        Metrics::create(&self.folder, history, state.compared_from)
    }

    pub(crate) fn write_config(&self, config: &ResolvedConfig) -> Result<()> {
        files::write(&self.folder.join(RESOLVED_CONFIG), toml::to_string(config)?.as_bytes())
    }
}

/// It loses its name first, so that a kill never leaves half a checkpoint. The user's files in it stay.
fn remove_checkpoint(folder: &Path) -> Result<()> {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    if folder.is_dir() && entries.all(|entry| entry.file_name().to_str().is_some_and(checkpoint::owns)) {
        let partial = folder.with_file_name(PARTIAL);
        remove(&partial)?;
        rename(folder, &partial)?;
        return remove(&partial);
    }
    log::warn!("{} holds files that vlft did not write, which stay", folder.display());
    remove_own(&set_aside(folder)?, checkpoint::owns)
}

/// Whether vlft wrote the page at `path`.
fn is_own_report(path: &Path) -> bool {
    std::fs::read_to_string(path).is_ok_and(|page| page.contains(r#"<meta name="generator" content="vlft">"#))
}
