//! Gemma 4's image processor: one tile, scaled up or down to a budget of tokens.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::{Patches, PixelSettings, RgbImage, read_settings};
use vlft_data::{ImageProcessor, Piece, SizeLimit, Tile};

use crate::vision::{VisionEncoder, agreed_patches};

/// The values of `max_soft_tokens` that the models are trained with, and that transformers takes.
const BUDGETS: [u32; 5] = [70, 140, 280, 560, 1120];

#[derive(Deserialize)]
struct Settings {
    #[serde(flatten)]
    pixels: PixelSettings,
    max_soft_tokens: u32,
    patch_size: usize,
    pooling_kernel_size: usize,
}

struct BudgetProcessor {
    pixels: PixelSettings,
    patches: Patches,
    default_budget: u32,
    /// In patches.
    longest_side: usize,
}

pub(super) fn read(folder: &Path, tower: &dyn VisionEncoder) -> Result<Box<dyn ImageProcessor>> {
    let defaults = json!({
        "resample": 3, "do_normalize": false, "image_mean": [0.0, 0.0, 0.0], "image_std": [1.0, 1.0, 1.0],
        "max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3,
    });
    let settings = read_settings::<Settings>(folder, defaults)?;
    let found = Patches { side: settings.patch_size, merge: settings.pooling_kernel_size, frames: 1 };
    let patches = agreed_patches(folder, found, tower)?;
    let place = folder.display();
    let default_budget = settings.max_soft_tokens;
    ensure!(
        BUDGETS.contains(&default_budget),
        "{place}: the image processor's max_soft_tokens is {default_budget}; it must be one of {BUDGETS:?}"
    );
    // The tower itself maps each value from [0, 1] to [-1, 1].
    let pixels = settings.pixels.normalizing(0.5, 0.5);
    Ok(Box::new(BudgetProcessor { pixels, patches, default_budget, longest_side: tower.longest_side() }))
}

impl BudgetProcessor {
    /// In pixels.
    fn area(&self, budget: u32) -> u32 {
        budget * self.patches.token_side().pow(2) as u32
    }

    /// The largest budget within the area, or else the smallest.
    fn budget(&self, max_pixels: u32) -> u32 {
        BUDGETS.into_iter().rfind(|&budget| self.area(budget) <= max_pixels).unwrap_or(BUDGETS[0])
    }

    /// Rows and columns of tokens: transformers' `get_aspect_ratio_preserving_size`, operation for operation.
    fn grid(&self, size: [u32; 2], max_pixels: u32) -> Result<[usize; 2]> {
        let [width, height] = size.map(f64::from);
        let budget = self.budget(max_pixels);
        let factor = (f64::from(self.area(budget)) / (height * width)).sqrt();
        let strip = |long: f64, short: f64| ((long / short) as usize).min(budget as usize);
        let grid = match [height, width].map(|length| (factor * length / self.patches.token_side() as f64) as usize) {
            [0, _] => [1, strip(width, height)],
            [_, 0] => [strip(height, width), 1],
            grid => grid,
        };
        ensure!(
            grid[0].max(grid[1]) * self.patches.merge <= self.longest_side,
            "at {width} x {height}, one side has more patches than the model has positions for; crop or pad it"
        );
        Ok(grid)
    }
}

impl ImageProcessor for BudgetProcessor {
    fn size_limit(&self) -> SizeLimit {
        let [default, least] = [self.default_budget, BUDGETS[0]].map(|budget| self.area(budget));
        SizeLimit { key: "max_pixels", unit: "an area, in pixels", default, least }
    }

    fn smaller(&self, limit: u32) -> Option<u32> {
        BUDGETS.into_iter().rfind(|&budget| budget < self.budget(limit)).map(|budget| self.area(budget))
    }

    fn soft_tokens(&self, limit: u32) -> Option<u32> {
        Some(self.budget(limit))
    }

    fn layout(&self, size: [u32; 2], limit: u32) -> Result<Vec<Piece>> {
        Ok(vec![Piece::Text("<|image>".into()), Piece::Tile(self.grid(size, limit)?), Piece::Text("<image|>".into())])
    }

    fn resize(&self, image: &RgbImage, limit: u32) -> Result<RgbImage> {
        let [rows, cols] = self.grid(image.dimensions().into(), limit)?;
        self.pixels.resize(image, [cols, rows].map(|tokens| (tokens * self.patches.token_side()) as u32))
    }

    fn tiles(&self, resized: &RgbImage) -> Result<Vec<Tile>> {
        let grid = [resized.height(), resized.width()].map(|length| length as usize / self.patches.token_side());
        Ok(vec![self.pixels.tile_with_channels_last(resized, grid, self.patches)])
    }
}
