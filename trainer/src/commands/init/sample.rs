//! The quick start's config and sample invoices, which are built into the program.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, File, include_dir};
use vlft_weights::files;

/// The folder holds symbolic links into configs/, which `cargo package` follows.
static STARTER: Dir = include_dir!("$CARGO_MANIFEST_DIR/starter");

/// Writes `invoice.toml` and its data into `folder`, and returns the config's path. It replaces no file.
pub fn init(folder: &Path) -> Result<PathBuf> {
    let starter: Vec<&File> = STARTER.files().chain(STARTER.dirs().flat_map(Dir::files)).collect();
    for file in &starter {
        let path = folder.join(file.path());
        let is_free = !path.exists() || files::read(&path)? == file.contents();
        ensure!(is_free, "{} exists and differs from the sample; choose another folder", path.display());
    }
    for file in starter {
        let path = folder.join(file.path());
        files::create_folder(path.parent().unwrap_or(folder))?;
        std::fs::write(&path, file.contents()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(folder.join(super::CONFIG))
}
