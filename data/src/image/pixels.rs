//! Resizing, normalizing and cutting into patches, as transformers' image processors do.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use vlft_weights::files;

use super::Tile;

/// Reads the image processor's settings. A missing or null key takes its value from `defaults`. Each step,
/// such as `do_normalize`, must be on unless the defaults turn it off.
pub fn read_settings<T: DeserializeOwned>(folder: &Path, mut defaults: Value) -> Result<T> {
    let mut path = folder.join("processor_config.json");
    let outer = if path.exists() { files::read_json(&path)? } else { Value::Null };
    let mut processor = outer["image_processor"].clone();
    if processor.is_null() {
        path = folder.join("preprocessor_config.json");
        processor = files::read_json(&path)?;
    }
    let steps = ["do_resize", "do_rescale", "do_normalize"].map(|key| (key, defaults[key] != false));
    for (key, value) in [outer, processor].iter().filter_map(Value::as_object).flatten() {
        if !value.is_null() {
            defaults[key] = value.clone();
        }
    }
    for (key, is_on) in steps {
        ensure!(defaults[key] != !is_on, "{}: vlft does not support {key} = {}", path.display(), !is_on);
    }
    files::parse(&defaults).with_context(|| path.display().to_string())
}

/// The settings that all image processors share.
#[derive(Deserialize)]
pub struct PixelSettings {
    /// Pillow's number for the filter.
    resample: u8,
    #[serde(default = "byte_to_unit")]
    rescale_factor: f32,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

fn byte_to_unit() -> f32 {
    1.0 / 255.0
}

/// How a tile is cut into patches, and how those merge into tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patches {
    /// A patch's side, in pixels.
    pub side: usize,
    /// A token's side, in patches.
    pub merge: usize,
    /// How often each channel is repeated, for a tower that was made for video.
    pub frames: usize,
}

impl Patches {
    /// A token's side, in pixels.
    pub fn token_side(self) -> usize {
        self.side * self.merge
    }

    /// The row and column of each patch in a grid of tokens, in the order of a [`Tile`].
    pub fn places(self, [rows, cols]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
        let merge = self.merge;
        (0..rows * cols * merge * merge).map(move |index| {
            let token = index / (merge * merge);
            let within = index % (merge * merge);
            [token / cols * merge + within / merge, token % cols * merge + within % merge]
        })
    }
}

/// Resizes with antialiasing, horizontally first. Each pass rounds to bytes, so the order affects the result.
pub(super) fn resized(image: &RgbImage, [width, height]: [u32; 2], filter: FilterType) -> Result<RgbImage> {
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    let source = ImageRef::new(image.width(), image.height(), image.as_raw(), PixelType::U8x3)?;
    let mut across = Image::new(width, image.height(), PixelType::U8x3);
    let mut down = Image::new(width, height, PixelType::U8x3);
    let mut resizer = Resizer::new();
    resizer.resize(&source, &mut across, &options)?;
    resizer.resize(&across, &mut down, &options)?;
    RgbImage::from_raw(width, height, down.into_vec()).context("the resized image has the wrong size")
}

impl PixelSettings {
    /// With this mean and standard deviation in every channel.
    pub fn normalizing(self, mean: f32, deviation: f32) -> Self {
        Self { image_mean: [mean; 3], image_std: [deviation; 3], ..self }
    }

    pub fn resize(&self, image: &RgbImage, size: [u32; 2]) -> Result<RgbImage> {
        let filter = match self.resample {
            1 => FilterType::Lanczos3,
            2 => FilterType::Bilinear,
            3 => FilterType::CatmullRom,
            other => bail!("the image processor's `resample` is {other}; vlft supports 1, 2 and 3"),
        };
        resized(image, size, filter)
    }

    /// Cuts out and normalizes `grid` tokens from the pixel `[x, y]` on. A patch is [channel, frame, row, column].
    pub fn tile(&self, image: &RgbImage, [x, y]: [usize; 2], grid: [usize; 2], patches: Patches) -> Tile {
        let side = patches.side;
        let stride = image.width() as usize * 3;
        let mut values = Vec::with_capacity(grid[0] * grid[1] * patches.token_side().pow(2) * 3 * patches.frames);
        for [row, col] in patches.places(grid) {
            for channel in (0..3).flat_map(|channel| std::iter::repeat_n(channel, patches.frames)) {
                let mean = self.image_mean[channel];
                let deviation = self.image_std[channel];
                for line in y + row * side..y + (row + 1) * side {
                    let pixels = image.as_raw()[line * stride + (x + col * side) * 3..][..side * 3].chunks_exact(3);
                    values.extend(pixels.map(|rgb| (f32::from(rgb[channel]) * self.rescale_factor - mean) / deviation));
                }
            }
        }
        Tile { grid, patches: values }
    }

    /// [`PixelSettings::tile`] of a whole image, in which a patch is [row, column, channel].
    pub fn tile_with_channels_last(&self, image: &RgbImage, grid: [usize; 2], patches: Patches) -> Tile {
        let mut tile = self.tile(image, [0, 0], grid, patches);
        let pixels = patches.side.pow(2);
        for patch in tile.patches.chunks_exact_mut(3 * pixels) {
            let planes = patch.to_vec();
            patch.iter_mut().enumerate().for_each(|(at, value)| *value = planes[at % 3 * pixels + at / 3]);
        }
        tile
    }
}
