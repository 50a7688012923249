//! The known models, each with the memory that it needs and the settings to start from.

use serde::Deserialize;
use toml::Table;

#[derive(Deserialize)]
pub(super) struct Recipe {
    pub(super) id: String,
    planned_gib: f64,
    pub(super) image_size: SizeKey,
    pub(super) lora: Table,
    pub(super) train: Table,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SizeKey {
    MaxPixels,
    LongestEdge,
}

impl Recipe {
    /// Largest first.
    pub(super) fn all() -> Vec<Self> {
        #[derive(Deserialize)]
        struct File {
            recipe: Vec<Recipe>,
        }
        toml::from_str::<File>(include_str!("recipes.toml")).expect("recipes.toml is valid").recipe
    }

    /// The plan's bytes, with an eighth and half a GiB to spare, for a GPU's context and for other programs.
    pub(super) fn memory(&self) -> usize {
        ((self.planned_gib * 1.125 + 0.5) * f64::from(1 << 30)) as usize
    }
}

impl SizeKey {
    /// The key, and a value near the images' own size, so that small print stays legible. `None` without images.
    pub(super) fn suited_to(self, images: &[[u32; 2]]) -> Option<(&'static str, u32)> {
        // An area only caps an image, so it can leave most as they are. A side also enlarges the small ones.
        let (key, percentile, step, most) = match self {
            Self::MaxPixels => ("max_pixels", 90, 1 << 18, 1 << 21),
            Self::LongestEdge => ("longest_edge", 50, 512, 2048),
        };
        let measure = |&[width, height]: &[u32; 2]| match self {
            Self::MaxPixels => width * height,
            Self::LongestEdge => width.max(height),
        };
        let mut sizes = Vec::from_iter(images.iter().map(measure));
        let (_, &mut size, _) = sizes.select_nth_unstable(images.len().checked_sub(1)? * percentile / 100);
        // Losing a tenth is better than a whole step more.
        Some((key, (size - size / 10).next_multiple_of(step).min(most)))
    }
}
