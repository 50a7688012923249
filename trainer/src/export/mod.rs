//! From an adapter to what a server loads: merging it, converting it, and the command that serves it.

mod advice;
mod convert;
mod merge;

use std::path::Path;

use anyhow::{Result, ensure};
use vlft_weights::export::Lora;

pub(crate) use advice::serving_advice;
pub use convert::{AdapterLayout, ConvertOptions, Converted, convert};
pub use merge::{MergeBase, MergeFormat, MergeOptions, Merged, Merger};

/// `scale` replaces the one in the adapter's files.
fn open_adapter(path: &Path, scale: Option<f64>) -> Result<Lora> {
    let mut adapter = Lora::open(path)?;
    if let Some(scale) = scale {
        ensure!(scale.is_finite(), "--scale is {scale}; it must be a finite number");
        adapter.set_scale(scale);
    } else if adapter.has_uncertain_scale() {
        let scale = adapter.updates()[0].scale;
        let alpha = scale * adapter.largest_rank() as f64;
        log::warn!(
            "scaling the adapter by alpha / rank = {scale}, as mlx-vlm has done since 0.5; if an older one trained it, \
             add --scale {alpha}"
        );
    }
    Ok(adapter)
}

/// The folder that the adapter's file is in.
fn folder_of(adapter: &Lora) -> &Path {
    adapter.path().parent().unwrap_or(Path::new(""))
}
