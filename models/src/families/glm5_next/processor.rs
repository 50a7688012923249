//! GLM's image processor: one tile, at the image's own size and padded with black, unless that is outside its limits.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::{Patches, PixelSettings, RgbImage, read_settings};
use vlft_data::{ImageProcessor, Piece, SizeLimit, Tile};

use crate::config::ensure_sizes;
use crate::vision::{VisionEncoder, agreed_patches};

/// The default limit, unless the model's is lower. That is 8,000 tokens, which any photo from a phone would take. This
/// is an A4 page at 110 dpi, and leaves 450 tokens of text before the indexer has to run.
const DEFAULT_TOKENS: usize = 1600;

#[derive(Deserialize)]
struct Settings {
    #[serde(flatten)]
    pixels: PixelSettings,
    min_image_tokens: usize,
    max_image_tokens: usize,
    patch_size: usize,
    merge_size: usize,
    temporal_patch_size: usize,
    patch_expand_factor: usize,
}

struct PaddingProcessor {
    pixels: PixelSettings,
    patches: Patches,
    least_tokens: usize,
    default_tokens: usize,
}

pub(super) fn read(folder: &Path, tower: &dyn VisionEncoder) -> Result<Box<dyn ImageProcessor>> {
    let defaults = json!({
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "min_image_tokens": 16, "max_image_tokens": 8000,
        "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2, "patch_expand_factor": 1,
    });
    let settings = read_settings::<Settings>(folder, defaults)?;
    let found = Patches { side: settings.patch_size, merge: settings.merge_size, frames: settings.temporal_patch_size };
    let patches = agreed_patches(folder, found, tower)?;
    let place = folder.display();
    ensure!(
        settings.patch_expand_factor == 1,
        "{place}: vlft supports only an image processor's patch_expand_factor of 1"
    );
    ensure_sizes!(settings, max_image_tokens);
    let default_tokens = settings.max_image_tokens.min(DEFAULT_TOKENS);
    let least_tokens = settings.min_image_tokens.min(default_tokens);
    Ok(Box::new(PaddingProcessor { pixels: settings.pixels, patches, least_tokens, default_tokens }))
}

impl PaddingProcessor {
    /// In pixels.
    fn area(&self, tokens: usize) -> usize {
        tokens * self.patches.token_side().pow(2)
    }

    fn tokens_within(&self, max_pixels: u32) -> usize {
        (max_pixels as usize / self.area(1)).max(1)
    }

    /// The rows and columns of tokens that cover an image.
    fn covering(&self, [width, height]: [usize; 2]) -> [usize; 2] {
        [height, width].map(|length| length.max(1).div_ceil(self.patches.token_side()))
    }

    /// transformers' `smart_resize`, in tokens. Too large an image gets the grid of the tallest copy that fits.
    fn grid(&self, size: [u32; 2], max_pixels: u32) -> [usize; 2] {
        let size @ [width, height] = size.map(|length| length as usize);
        let fits = |&[rows, cols]: &[usize; 2]| rows * cols <= self.tokens_within(max_pixels);
        let mut grid = self.covering(size);
        if grid[0] * grid[1] < self.least_tokens {
            let growth = (self.area(self.least_tokens) as f64 / (width * height) as f64).sqrt();
            grid = self.covering(size.map(|length| (length as f64 * growth).ceil() as usize));
        }
        let smaller = (1..=height).rev().map(|lower| self.covering([width * lower / height, lower]));
        [grid].into_iter().chain(smaller).find(fits).unwrap_or([1, 1])
    }

    /// A copy of `image`, with black at the right and the bottom up to this size.
    fn padded(image: &RgbImage, [width, height]: [usize; 2]) -> RgbImage {
        let mut canvas = RgbImage::new(width as u32, height as u32);
        for (to, from) in canvas.chunks_mut(3 * width).zip(image.chunks(3 * image.width() as usize)) {
            to[..from.len()].copy_from_slice(from);
        }
        canvas
    }
}

impl ImageProcessor for PaddingProcessor {
    fn size_limit(&self) -> SizeLimit {
        let [default, least] = [self.default_tokens, self.least_tokens].map(|tokens| self.area(tokens) as u32);
        SizeLimit { key: "max_pixels", unit: "an area, in pixels", default, least }
    }

    fn smaller(&self, limit: u32) -> Option<u32> {
        let tokens = self.tokens_within(limit) * 9 / 10;
        (tokens >= self.least_tokens.max(1)).then(|| self.area(tokens) as u32)
    }

    fn most_tokens(&self, limit: u32) -> Option<u32> {
        Some(self.tokens_within(limit) as u32)
    }

    fn layout(&self, size: [u32; 2], limit: u32) -> Result<Vec<Piece>> {
        Ok(vec![Piece::Tile(self.grid(size, limit))])
    }

    /// Pads only as far as into the last row and column of tokens, so that a shifted view takes its margin's colour from
    /// the page.
    fn resize(&self, image: &RgbImage, limit: u32) -> Result<RgbImage> {
        let side = self.patches.token_side();
        let [rows, cols] = self.grid(image.dimensions().into(), limit);
        let size @ [width, height] = [image.width(), image.height()].map(f64::from);
        let mut scale = ((rows * side) as f64 / height).min((cols * side) as f64 / width);
        if width * height >= self.area(self.least_tokens) as f64 {
            scale = scale.min(1.0);
        }
        let tokens = [cols, rows];
        let content = [0, 1].map(|axis| ((size[axis] * scale) as usize).clamp(1, tokens[axis] * side));
        let resized = self.pixels.resize(image, content.map(|length| length as u32))?;
        Ok(Self::padded(&resized, [0, 1].map(|axis| content[axis].max((tokens[axis] - 1) * side + 1))))
    }

    fn tiles(&self, resized: &RgbImage) -> Result<Vec<Tile>> {
        let grid @ [rows, cols] = self.covering([resized.width(), resized.height()].map(|length| length as usize));
        let whole = Self::padded(resized, [cols, rows].map(|tokens| tokens * self.patches.token_side()));
        Ok(vec![self.pixels.tile(&whole, [0, 0], grid, self.patches)])
    }
}
