//! A run's output folder.

pub(crate) mod adapter_files;
mod checkpoint;
mod metrics;
pub(crate) mod predictions;
pub(crate) mod resume;
pub(crate) mod score;
mod tensorboard;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use vlft_weights::{Adapter, files};

use crate::inputs::features::FeatureCache;
use crate::inputs::metadata::digest;
use crate::resolve::ResolvedConfig;
pub(crate) use checkpoint::{Identity, RunCheckpoint, State};
pub use metrics::Validation;
pub(crate) use metrics::{Event, Metrics};

const ADAPTER: &str = "adapter";
const CACHE: &str = "feature-cache";
const CHECKPOINTS: &str = "checkpoints";
/// Where the printed command puts a merge.
pub(crate) const MERGED: &str = "merged";
const METRICS: &str = "metrics.jsonl";
/// A folder that is being written or deleted.
const PARTIAL: &str = ".vlft-partial";
/// A whole adapter that has yet to take its place.
const STAGED: &str = ".vlft-adapter";
/// While it is there, the run in the folder is being deleted, and what is left of it counts for nothing.
const CLEARING: &str = ".vlft-clearing";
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

pub(crate) fn adapter_folder(output: &Path) -> PathBuf {
    output.join(ADAPTER)
}

/// Each rank has its own, as ranks may share the output folder.
pub(crate) fn cache_folder(output: &Path, rank: usize) -> PathBuf {
    output.join(if rank == 0 { CACHE.into() } else { format!("{CACHE}-{rank}") })
}

pub(crate) fn remove_cache(output: &Path, rank: usize) -> Result<()> {
    remove_own(&cache_folder(output, rank), FeatureCache::owns)
}

fn is_being_cleared(output: &Path) -> bool {
    output.join(CLEARING).exists()
}

pub(crate) fn has_adapter(output: &Path) -> bool {
    !is_being_cleared(output) && adapter_files::FILES.iter().any(|name| adapter_folder(output).join(name).exists())
}

pub(crate) fn holds_a_run(output: &Path) -> bool {
    has_adapter(output)
        || (output.join(METRICS).exists() && !is_being_cleared(output))
        || !checkpoints(output).is_empty()
}

/// Whether `path` is the run's adapter or one of its checkpoints.
pub(crate) fn is_part_of_run(path: &Path, output: &Path) -> bool {
    let mut parts = [ADAPTER, CHECKPOINTS].into_iter().flat_map(|name| output.join(name).canonicalize());
    path.canonicalize().is_ok_and(|path| parts.any(|part| path.starts_with(part)))
}

/// Whether `path` is where the run's printed command puts its merge.
pub(crate) fn is_merge_of_run(path: &Path, output: &Path) -> bool {
    path.canonicalize().is_ok_and(|path| output.join(MERGED).canonicalize().is_ok_and(|merged| merged == path))
}

fn step_of(name: &str) -> Option<usize> {
    name.strip_prefix("step-")?.parse().ok()
}

/// Each `step-N` with its `N`, newest first.
pub(crate) fn checkpoints(output: &Path) -> Vec<(usize, PathBuf)> {
    if is_being_cleared(output) { Vec::new() } else { checkpoint_folders(output) }
}

fn checkpoint_folders(output: &Path) -> Vec<(usize, PathBuf)> {
    let entries = fs::read_dir(output.join(CHECKPOINTS)).into_iter().flatten().flatten();
    let numbered = |entry: fs::DirEntry| Some((step_of(entry.file_name().to_str()?)?, entry.path()));
    let mut found: Vec<_> = entries.filter_map(numbered).collect();
    found.sort_by(|a, b| b.cmp(a));
    found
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

/// Renames `path` to a name that is free, and returns that.
fn set_aside(path: &Path) -> Result<PathBuf> {
    let mut names = (1..).map(|number| path.with_added_extension(format!("set-aside-{number}")));
    let aside = names.find(|name| !name.exists()).unwrap_or_default();
    rename(path, &aside)?;
    log::warn!("moved {} to {}", path.display(), aside.display());
    Ok(aside)
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))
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

/// Deletes the files whose names are vlft's, and the folder if that leaves it empty.
fn remove_own(folder: &Path, is_own: impl Fn(&str) -> bool) -> Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(&is_own) {
            fs::remove_file(entry.path()).with_context(|| format!("cannot delete {}", entry.path().display()))?;
        }
    }
    fs::remove_dir(folder).ok();
    Ok(())
}

fn remove(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot delete {}", folder.display()))?;
    }
    Ok(())
}

/// Has `fill` write a new folder under another name, and gives it its own only once it is whole and on the disk.
pub(crate) fn write_whole(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let parent = folder.parent().unwrap_or(folder);
    let partial = parent.join(PARTIAL);
    remove(&partial)?;
    files::create_folder(&partial)?;
    if let Err(error) = fill(&partial) {
        // Gives the space back on a full disk. The first error is the one to report.
        remove(&partial).ok();
        return Err(error);
    }
    let publish = || {
        File::open(&partial)?.sync_all()?;
        fs::rename(&partial, folder)?;
        File::open(parent)?.sync_all()
    };
    publish().with_context(|| format!("cannot write {}", folder.display()))
}

/// Whether vlft wrote the page at `path`.
fn is_own_report(path: &Path) -> bool {
    std::fs::read_to_string(path).is_ok_and(|page| page.contains(r#"<meta name="generator" content="vlft">"#))
}
