//! Qwen's image processor: one tile, near the image's own size and shape, with its area between two limits.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::{Patches, PixelSettings, RgbImage, read_settings};
use vlft_data::{ImageProcessor, Piece, SizeLimit, Tile};

use crate::vision::{VisionEncoder, agreed_patches};

const WIDEST_RATIO: f64 = 200.0;

#[derive(Deserialize)]
struct Settings {
    #[serde(flatten)]
    pixels: PixelSettings,
    size: Size,
    min_pixels: Option<u32>,
    max_pixels: Option<u32>,
    patch_size: usize,
    merge_size: usize,
    temporal_patch_size: usize,
}

/// Both are areas in pixels, in spite of their names.
#[derive(Deserialize)]
struct Size {
    shortest_edge: Option<u32>,
    longest_edge: Option<u32>,
}

struct AreaProcessor {
    pixels: PixelSettings,
    patches: Patches,
    min_pixels: u32,
    max_pixels: u32,
}

pub(super) fn read(folder: &Path, tower: &dyn VisionEncoder) -> Result<Box<dyn ImageProcessor>> {
    let defaults = json!({
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
        "patch_size": 14,
        "merge_size": 2,
        "temporal_patch_size": 2,
    });
    let settings = read_settings::<Settings>(folder, defaults)?;
    let found = Patches { side: settings.patch_size, merge: settings.merge_size, frames: settings.temporal_patch_size };
    let patches = agreed_patches(folder, found, tower)?;
    let place = folder.display();
    let limits =
        settings.min_pixels.or(settings.size.shortest_edge).zip(settings.max_pixels.or(settings.size.longest_edge));
    let (min_pixels, max_pixels) =
        limits.with_context(|| format!("{place}: the image processor has no size limits"))?;
    Ok(Box::new(AreaProcessor { pixels: settings.pixels, patches, min_pixels, max_pixels }))
}

impl AreaProcessor {
    /// Rows and columns of tokens: transformers' `smart_resize`, operation for operation.
    fn grid(&self, size: [u32; 2], max_pixels: u32) -> Result<[usize; 2]> {
        let [width, height] = size.map(f64::from);
        let side = self.patches.token_side() as f64;
        ensure!(
            width.max(height) / width.min(height) <= WIDEST_RATIO,
            "at {width} x {height}, one side is over {WIDEST_RATIO} times the other, which Qwen refuses; crop or pad it"
        );
        let mut grid = [height, width].map(|length| (length / side).round_ties_even());
        let area = grid[0] * grid[1] * side * side;
        let least = f64::from(self.min_pixels);
        let most = f64::from(max_pixels);
        if area > most {
            let shrink = (height * width / most).sqrt();
            grid = [height, width].map(|length| (length / shrink / side).floor());
        } else if area < least {
            let growth = (least / (height * width)).sqrt();
            grid = [height, width].map(|length| (length * growth / side).ceil());
        }
        Ok(grid.map(|tokens| tokens.max(1.0) as usize))
    }
}

impl ImageProcessor for AreaProcessor {
    fn size_limit(&self) -> SizeLimit {
        SizeLimit { key: "max_pixels", unit: "an area, in pixels", default: self.max_pixels, least: self.min_pixels }
    }

    fn smaller(&self, limit: u32) -> Option<u32> {
        let token = self.patches.token_side().pow(2) as u32;
        Some(limit / 10 * 9 / token * token).filter(|&smaller| smaller >= self.min_pixels.max(token))
    }

    fn layout(&self, size: [u32; 2], limit: u32) -> Result<Vec<Piece>> {
        Ok(vec![Piece::Tile(self.grid(size, limit)?)])
    }

    fn resize(&self, image: &RgbImage, limit: u32) -> Result<RgbImage> {
        let [rows, cols] = self.grid(image.dimensions().into(), limit)?;
        self.pixels.resize(image, [cols, rows].map(|tokens| (tokens * self.patches.token_side()) as u32))
    }

    fn tiles(&self, resized: &RgbImage) -> Result<Vec<Tile>> {
        let grid = [resized.height(), resized.width()].map(|length| length as usize / self.patches.token_side());
        Ok(vec![self.pixels.tile(resized, [0, 0], grid, self.patches)])
    }
}
