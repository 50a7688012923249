//! Idefics3's image processor: square tiles that cover the image, and then the whole image as one more.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::{Patches, PixelSettings, RgbImage, read_settings};
use vlft_data::{ImageProcessor, Piece, SizeLimit, Tile};

use crate::vision::VisionEncoder;

/// No image is made longer than this, whatever the limit.
const LONGEST_EDGE: u32 = 4096;
const BORDER: &str = "<fake_token_around_image>";

#[derive(Deserialize)]
struct Settings {
    #[serde(flatten)]
    pixels: PixelSettings,
    size: Edge,
    /// A tile's side.
    max_image_size: Edge,
    do_image_splitting: bool,
    image_seq_len: usize,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: u32,
}

struct TileProcessor {
    settings: Settings,
    patches: Patches,
    /// A tile's side, in pixels.
    side: u32,
    /// A tile's rows and columns of tokens.
    grid: [usize; 2],
}

pub(super) fn read(folder: &Path, tower: &dyn VisionEncoder) -> Result<Box<dyn ImageProcessor>> {
    let defaults = json!({
        "resample": 1,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": true,
        "image_seq_len": 169,
    });
    let settings = read_settings::<Settings>(folder, defaults)?;
    let patches = tower.patches();
    let side = settings.max_image_size.longest_edge;
    let tokens = side as usize / patches.token_side();
    ensure!(
        tokens > 0 && tokens * tokens == settings.image_seq_len,
        "{}: image_seq_len is {}, but a tile has {} tokens; use the model's own processor_config.json",
        folder.display(),
        settings.image_seq_len,
        tokens * tokens
    );
    Ok(Box::new(TileProcessor { settings, patches, side, grid: [tokens; 2] }))
}

/// Scales a size so that its longer side is `long`, then rounds the shorter side down and applies `adjust` to it.
/// The arithmetic follows transformers exactly, since its rounding decides the number of tiles.
fn with_long_side([width, height]: [u32; 2], long: u32, adjust: impl Fn(u32) -> u32) -> [u32; 2] {
    let ratio = f64::from(width) / f64::from(height);
    let short = |length: f64| adjust(length as u32).max(1);
    if width >= height { [long, short(f64::from(long) / ratio)] } else { [short(f64::from(long) * ratio), long] }
}

impl TileProcessor {
    /// The image is resized twice: to the limit, and then to whole tiles.
    fn sizes(&self, size: [u32; 2], limit: u32) -> [[u32; 2]; 2] {
        let mut limited = with_long_side(size, limit, |short| short.saturating_add(short % 2));
        if limit > LONGEST_EDGE {
            limited = with_long_side(limited, LONGEST_EDGE, |short| short);
        }
        let whole_tiles = |length: u32| length.max(1).next_multiple_of(self.side);
        let tiled = with_long_side(limited, whole_tiles(limited[0].max(limited[1])), whole_tiles);
        [limited, if self.settings.do_image_splitting { tiled } else { [self.side; 2] }]
    }

    /// The rows and columns of tiles that the image is split into: zero if it fits in one tile.
    fn splits(&self, [width, height]: [u32; 2]) -> [usize; 2] {
        if width.max(height) > self.side { [height, width].map(|length| (length / self.side) as usize) } else { [0; 2] }
    }
}

impl ImageProcessor for TileProcessor {
    fn size_limit(&self) -> SizeLimit {
        SizeLimit {
            key: "longest_edge",
            unit: "a side, in pixels",
            default: self.settings.size.longest_edge,
            least: self.side,
        }
    }

    fn smaller(&self, limit: u32) -> Option<u32> {
        Some(limit.saturating_sub(1) / self.side * self.side).filter(|&smaller| smaller > 0)
    }

    fn layout(&self, size: [u32; 2], limit: u32) -> Result<Vec<Piece>> {
        let [rows, cols] = self.splits(self.sizes(size, limit)[1]);
        let mut pieces = Vec::new();
        for (row, col) in (1..=rows).flat_map(|row| (1..=cols).map(move |col| (row, col))) {
            let line_end = if row > 1 && col == 1 { "\n" } else { "" };
            pieces.extend([Piece::Text(format!("{line_end}{BORDER}<row_{row}_col_{col}>")), Piece::Tile(self.grid)]);
        }
        let gap = if rows > 0 { "\n\n" } else { "" };
        pieces.extend([
            Piece::Text(format!("{gap}{BORDER}<global-img>")),
            Piece::Tile(self.grid),
            Piece::Text(BORDER.into()),
        ]);
        Ok(pieces)
    }

    fn resize(&self, image: &RgbImage, limit: u32) -> Result<RgbImage> {
        let pixels = &self.settings.pixels;
        let [limited, tiled] = self.sizes(image.dimensions().into(), limit);
        pixels.resize(&pixels.resize(image, limited)?, tiled)
    }

    fn tiles(&self, resized: &RgbImage) -> Result<Vec<Tile>> {
        let pixels = &self.settings.pixels;
        let [rows, cols] = self.splits(resized.dimensions().into());
        let side = self.side as usize;
        let corners = (0..rows * cols).map(|tile| [tile % cols * side, tile / cols * side]);
        let mut tiles: Vec<_> = corners.map(|corner| pixels.tile(resized, corner, self.grid, self.patches)).collect();
        tiles.push(pixels.tile(&pixels.resize(resized, [self.side; 2])?, [0, 0], self.grid, self.patches));
        Ok(tiles)
    }
}
