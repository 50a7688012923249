//! `vlft merge` and `vlft convert`, which turn an adapter into what a server loads.

mod convert;
mod merge;

use std::path::Path;

use anyhow::{Result, ensure};
use vlft_weights::export::Lora;

pub use convert::{ConvertOptions, Converted, convert};
pub use merge::{MergeBase, MergeOptions, Merged, Merger};
pub use vlft_weights::export::{AdapterLayout, MergeFormat};

/// The limit of `--scale`. A trained adapter's scale, alpha over rank, is rarely above 32.
const LARGEST_SCALE: f64 = 1e4;

/// `scale` replaces the one in the adapter's files.
fn open_adapter(path: &Path, scale: Option<f64>) -> Result<Lora> {
    let mut adapter = Lora::open(path)?;
    if let Some(scale) = scale {
        ensure!(
            scale.abs() <= LARGEST_SCALE,
            "--scale is {scale:e}; it must be a finite number, of at most {LARGEST_SCALE}"
        );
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
