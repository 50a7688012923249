//! `vlft convert`

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;
use vlft_weights::export::{Conversion, Layout, LeftOut};
use vlft_weights::files;

use super::open_adapter;
use crate::inputs::metadata::{self, AdapterMetadata};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AdapterLayout {
    /// For PEFT, vLLM and vLLM-Omni; also for vlft, where all modules have one rank
    Peft,
    /// For mlx-vlm and mlx-lm
    Mlx,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// By default MLX for a PEFT adapter, and PEFT for any other.
    pub to: Option<AdapterLayout>,
    /// From a ComfyUI or kohya file, keep the modules outside attention too.
    pub include_mlp: bool,
    /// Replaces the scale that the adapter's files give.
    pub scale: Option<f64>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Converted {
    pub folder: PathBuf,
    pub layout: AdapterLayout,
    pub modules: usize,
    /// The largest.
    pub rank: usize,
    left_out: Vec<LeftOut>,
}

/// Writes the adapter at `adapter`, a folder or a safetensors file, to the new folder `out` in another layout.
pub fn convert(adapter: &Path, out: &Path, options: &ConvertOptions) -> Result<Converted> {
    let adapter = &open_adapter(adapter, options.scale)?;
    let include_mlp = options.include_mlp;
    ensure!(
        !include_mlp || adapter.layout() == Layout::SingleFile,
        "--include-mlp is for ComfyUI and kohya files, and every module of {} is converted; remove it",
        adapter.path().display()
    );
    let other = if adapter.layout() == Layout::Peft { AdapterLayout::Mlx } else { AdapterLayout::Peft };
    let layout = options.to.unwrap_or(other);
    let to = if layout == AdapterLayout::Mlx { Layout::Mlx } else { Layout::Peft };
    let recorded = AdapterMetadata::read(adapter.folder())?;
    let done = Conversion { adapter, out, to, include_mlp, companions: &[metadata::FILE] }.run()?;
    if let Some(mut recorded) = recorded {
        recorded.ancestors = metadata::lineage(adapter.path())?;
        files::write_json(&out.join(metadata::FILE), &recorded)?;
    }
    Ok(Converted { folder: out.to_owned(), layout, modules: done.modules, rank: done.rank, left_out: done.left_out })
}

impl Converted {
    /// Each key that the new adapter lacks, with the reason.
    pub fn left_out(&self) -> impl Iterator<Item = (&str, &str)> {
        self.left_out.iter().map(|left_out| (left_out.key.as_str(), left_out.reason))
    }
}

impl fmt::Display for Converted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut count = 0;
        for group in self.left_out.chunk_by(|a, b| a.reason == b.reason) {
            writeln!(f, "left out ({}):", group[0].reason)?;
            group.iter().try_for_each(|left_out| writeln!(f, "  {}", left_out.key))?;
            count += group.len();
        }
        let folder = self.folder.display();
        let Self { modules, rank, .. } = self;
        let layout = if self.layout == AdapterLayout::Mlx { "MLX" } else { "PEFT" };
        write!(
            f,
            "wrote {folder}: {modules} modules in {layout}'s layout, of rank {rank} at most; {count} keys left out"
        )
    }
}
