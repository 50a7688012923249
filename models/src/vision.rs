//! What a family's vision tower must provide.

use std::path::Path;

use anyhow::{Result, ensure};
use vlft_data::image::Patches;
use vlft_ops::Var;

use crate::layers::{Pass, Position};

/// A vision tower with its connector.
pub(crate) trait VisionEncoder: Send + Sync {
    fn patches(&self) -> Patches;
    /// How many matrices [`VisionEncoder::forward`] returns.
    fn levels(&self) -> usize {
        1
    }
    /// The most patches along a side of a tile.
    fn longest_side(&self) -> usize {
        usize::MAX
    }
    /// Encodes tiles that lie end to end and do not attend to each other. `grids` has each tile's rows and columns of
    /// image tokens. Returns the tokens' embeddings, then any features that the decoder's blocks add later. Each is
    /// [tokens, the decoder's hidden size].
    fn forward(&self, pass: &Pass, patches: &Var, grids: &[[usize; 2]]) -> Result<Vec<Var>>;
}

/// The number of patches in each tile.
pub(crate) fn patch_counts(patches: Patches, grids: &[[usize; 2]]) -> impl Iterator<Item = usize> {
    grids.iter().map(move |[rows, cols]| rows * cols * patches.merge.pow(2))
}

/// Each patch's row and column in its tile.
pub(crate) fn patch_positions(patches: Patches, grids: &[[usize; 2]]) -> Vec<Position> {
    grids.iter().flat_map(|&grid| patches.places(grid)).map(|[row, col]| [0, row, col]).collect()
}

/// The tower's patches, if the image processor in `folder` cuts the same ones.
pub(crate) fn agreed_patches(folder: &Path, found: Patches, tower: &dyn VisionEncoder) -> Result<Patches> {
    let patches = tower.patches();
    let place = folder.display();
    ensure!(
        found == patches,
        "{place}: the image processor has {found:?} and config.json {patches:?}; use one model's files"
    );
    Ok(patches)
}
