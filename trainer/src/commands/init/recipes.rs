//! The known models, each with the memory that it needs and the settings to start from.

use serde::Deserialize;
use toml::Table;

use super::image_size::SizeKey;

#[derive(Deserialize)]
pub(super) struct Recipe {
    pub(super) id: String,
    planned_gib: f64,
    pub(super) image_size: SizeKey,
    /// Its settings were chosen by experiments on this model.
    #[serde(default)]
    pub(super) is_tuned: bool,
    pub(super) lora: Table,
    pub(super) train: Table,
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
