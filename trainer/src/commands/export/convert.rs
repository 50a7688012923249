//! `vlft convert`

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use vlft_weights::export::{self, AdapterLayout, Conversion, GGUF_ADAPTER, Lora};
use vlft_weights::{Source, files};

use super::open_adapter;
use crate::config::Quantize;
use crate::inputs::adapter;
use crate::inputs::metadata::{self, AdapterMetadata};
use crate::report::{llama_cpp, serving};

#[derive(Clone, Debug, Default, clap::Args)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// By default MLX for a PEFT adapter, and PEFT for any other
    #[arg(long, value_name = "LAYOUT")]
    pub to: Option<AdapterLayout>,
    /// For GGUF, the base model's folder or Hugging Face id: by default the one that the adapter names
    #[arg(long)]
    pub model: Option<String>,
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
    /// For GGUF, how to run it. For any layout, what differs outside vlft.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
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
    if layout == AdapterLayout::Gguf {
        return to_gguf(adapter, out, options.model.as_deref(), &recorded.unwrap_or_default());
    }
    ensure!(options.model.is_none(), "--model is for --to gguf; remove it");
    let summary = Conversion { adapter, out, to: layout, include_mlp, companions: &[metadata::FILE] }.run()?;
    let route = recorded.as_ref().and_then(serving::difference);
    if let Some(mut recorded) = recorded {
        recorded.ancestors = metadata::lineage(adapter.path())?;
        files::write_json(&out.join(metadata::FILE), &recorded)?;
    }
    Ok(Converted { folder: out.to_owned(), layout, summary, route })
}

/// Only the model's config.json is read.
fn to_gguf(adapter: &Lora, out: &Path, model: Option<&str>, recorded: &AdapterMetadata) -> Result<Converted> {
    let path = adapter.path().display();
    ensure!(adapter.layout == AdapterLayout::Peft, "{path} is not PEFT's; convert it with --to peft first");
    let named = adapter::base_id(adapter.folder());
    let id = model.or(named.as_deref()).with_context(|| format!("{path} names no model; give it with --model"))?;
    let source = Source::open(id, recorded.revision.as_deref().filter(|_| named.as_deref() == Some(id)));
    let source = source.context("GGUF's layout follows the model's config.json; name the model with --model")?;
    let config = files::read_json(&source.folder().join("config.json"))?;
    let summary = export::to_gguf(adapter, &config, out)?;
    if recorded.quantize == Quantize::Nf4 {
        log::warn!("the adapter was trained on weights rounded to NF4, which only `vlft merge` puts under it");
    }
    let route = llama_cpp::route(source.folder(), Some(&out.join(GGUF_ADAPTER)), &config, recorded);
    Ok(Converted { folder: out.to_owned(), layout: AdapterLayout::Gguf, summary, route })
}

impl fmt::Display for Converted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let export::Converted { modules, rank, left_out } = &self.summary;
        for group in left_out.chunk_by(|a, b| a.reason == b.reason) {
            writeln!(f, "left out ({}):", group[0].reason)?;
            group.iter().try_for_each(|left_out| writeln!(f, "  {}", left_out.key))?;
        }
        let layout = match self.layout {
            AdapterLayout::Mlx => "MLX",
            AdapterLayout::Gguf => "llama.cpp",
            _ => "PEFT",
        };
        write!(f, "wrote {}: {modules} modules in {layout}'s layout, ", self.folder.display())?;
        write!(f, "of rank {rank} at most; {} keys left out", left_out.len())?;
        self.route.iter().try_for_each(|route| write!(f, "\n{route}"))
    }
}
