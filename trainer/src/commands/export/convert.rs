//! `vlft convert`

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;
use vlft_weights::export::{self, AdapterLayout, Conversion};
use vlft_weights::files;

use super::open_adapter;
use crate::inputs::metadata::{self, AdapterMetadata};

#[derive(Clone, Debug, Default, clap::Args)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// By default MLX for a PEFT adapter, and PEFT for any other
    #[arg(long, value_name = "LAYOUT")]
    pub to: Option<AdapterLayout>,
    /// From a ComfyUI or kohya file, keep the modules outside attention too
    #[arg(long)]
    pub include_mlp: bool,
    /// Multiply B A by this, and not by the scale in the adapter's files
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    pub scale: Option<f64>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Converted {
    pub folder: PathBuf,
    pub layout: AdapterLayout,
    #[serde(flatten)]
    pub summary: export::Converted,
}

/// Writes the adapter at `adapter`, a folder or a safetensors file, to the new folder `out` in another layout.
pub fn convert(adapter: &Path, out: &Path, options: &ConvertOptions) -> Result<Converted> {
    let adapter = &open_adapter(adapter, options.scale)?;
    let include_mlp = options.include_mlp;
    ensure!(
        !include_mlp || adapter.layout == AdapterLayout::SingleFile,
        "--include-mlp is for ComfyUI and kohya files, and every module of {} is converted; remove it",
        adapter.path().display()
    );
    let other = if adapter.layout == AdapterLayout::Peft { AdapterLayout::Mlx } else { AdapterLayout::Peft };
    let layout = options.to.unwrap_or(other);
    let recorded = AdapterMetadata::read(adapter.folder())?;
    let summary = Conversion { adapter, out, to: layout, include_mlp, companions: &[metadata::FILE] }.run()?;
    if let Some(mut recorded) = recorded {
        recorded.ancestors = metadata::lineage(adapter.path())?;
        files::write_json(&out.join(metadata::FILE), &recorded)?;
    }
    Ok(Converted { folder: out.to_owned(), layout, summary })
}

impl fmt::Display for Converted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let export::Converted { modules, rank, left_out } = &self.summary;
        for group in left_out.chunk_by(|a, b| a.reason == b.reason) {
            writeln!(f, "left out ({}):", group[0].reason)?;
            group.iter().try_for_each(|left_out| writeln!(f, "  {}", left_out.key))?;
        }
        let layout = if self.layout == AdapterLayout::Mlx { "MLX" } else { "PEFT" };
        write!(f, "wrote {}: {modules} modules in {layout}'s layout, ", self.folder.display())?;
        write!(f, "of rank {rank} at most; {} keys left out", left_out.len())
    }
}
